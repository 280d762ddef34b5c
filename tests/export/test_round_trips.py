"""Every export converts back to the data that went into the store."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import zarr
from export.export_stores import ATTRS, assert_holds, assert_same, rich_episodes, usual_episodes, write

import rolloutstore as rs
from rolloutstore.format import storage

NAMES = {"npz": "out", "series": "out.npz", "parquet": "out.parquet", "zarr": "out.zarr", "minari": "out-v0"}
every_format = pytest.mark.parametrize("format", NAMES)


def exported(tmp_path, store, format):
    rs.export(store, tmp_path / NAMES[format], format=format, columns=list(store.schema), stand_ins=True)
    return tmp_path / NAMES[format]


def converted(path, **options):
    return rs.convert(path, path.with_name("back"), workers=1, progress=False, **options)


@every_format
@pytest.mark.parametrize("lengths", [(9, 3, 14), (3, 3, 3), (2,)])
def test_everything_comes_back(tmp_path, format, lengths, monkeypatch):
    monkeypatch.setattr(storage, "SLICE_BYTES", 13_000)  # so that blocks end within episodes
    episodes = rich_episodes(lengths)
    if len(episodes) > 1:
        for name in ("goal", "seed", "task", "won"):
            del episodes[1][1][name]
    back = converted(exported(tmp_path, write(tmp_path / "s", episodes)[::-1], format))
    assert_holds(back, episodes[::-1])
    assert (back.alignment, back.attrs, list(back.schema)) == ("obs_first", ATTRS, list(episodes[0][0]))


@every_format
@pytest.mark.parametrize("alignment", ["action_first", "obs_first", None])
def test_every_dtype_and_alignment_with_episodes_of_one_step(tmp_path, format, alignment):
    rng, episodes = np.random.default_rng(0), []
    dtypes = [np.dtype(code) for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]
    for length in (1, 4, 1):
        columns = {f"c_{d}": np.frombuffer(rng.bytes(length * 2 * d.itemsize), d).reshape(length, 2) for d in dtypes}
        columns |= {"obs": rng.random((length, 2)) > 0.5, "action": rng.integers(0, 5, length)}
        columns |= {"zeros": np.full(length, -0.0), "path": np.array(["frames/0.png"] * (length + 1), object)}
        meta = {f"v_{dtype}": dtype.type(length) for dtype in dtypes} if length == 1 else {}
        episodes.append((columns, meta, {"path": np.array(["before"], object), "action": np.array([7, 8])}))
    store = write(tmp_path / "s", episodes, alignment=alignment)
    back = converted(exported(tmp_path, store, format))
    assert_holds(back, [(c, {name: value.item() for name, value in m.items()}, h) for c, m, h in episodes])
    assert (back.alignment, back.episodes.schema) == (alignment, store.episodes.schema)


@every_format
def test_any_name_comes_back_and_none_leaves_the_export(tmp_path, format):
    names = ["../../up", "/abs", "a", "a/b", "A", "", ".", "x\0y", "zarr.json", "_step", "rolloutstore", "é" * 300]
    names += ["history_obs", "final", "total_steps", "file", "arr_0", "obs/pixels", "x.npy", "a.b"]
    episodes = rich_episodes((3, 4))
    for columns, meta, _ in episodes:
        columns |= {name: columns["reward"] + number for number, name in enumerate(names)}
        meta |= {"infos": 1, "../value": 2, "observations": 3, "episode_ends": 4}
    (tmp_path / "deep").mkdir()
    path = exported(tmp_path / "deep", write(tmp_path / "s", episodes), format)
    assert sorted(tmp_path.iterdir()) + sorted(path.parent.iterdir()) == [path.parent, tmp_path / "s", path]
    assert_holds(converted(path), episodes)


@every_format
def test_the_options_of_convert_still_apply(tmp_path, format):
    path = exported(tmp_path, write(tmp_path / "s", usual_episodes()), format)
    back = converted(path, drop="obs", rename={"reward": "score"}, min_length=4)
    assert (list(back.schema), back.num_steps) == (["action", "score", "terminated", "truncated"], 23)


@pytest.mark.parametrize("format", ["npz", "series", "zarr", "minari"])
def test_the_plain_layout_alone_gives_the_steps(tmp_path, format, monkeypatch):
    """As when another tool has copied the arrays and not the description."""
    episodes = usual_episodes()
    path = exported(tmp_path, write(tmp_path / "s", episodes), format)
    monkeypatch.setattr("rolloutstore.converters.formats.exported.VERSION", "another")
    for episode, (columns, _, _) in zip(converted(path), episodes, strict=True):
        for name, rows in columns.items():
            assert_same(episode[name][: len(episode)], rows[: len(episode)])


def test_a_parquet_table_may_lose_whole_episodes(tmp_path):
    path = exported(tmp_path, write(tmp_path / "s", rich_episodes()), "parquet")
    pq.write_table(pq.read_table(path).filter(pc.field("_episode") != 1), path)
    assert_holds(converted(path), rich_episodes()[::2])


def test_an_edited_export_is_read_like_any_other_file(tmp_path, capsys):
    path = exported(tmp_path, write(tmp_path / "s", usual_episodes()), "zarr")
    zarr.open_group(path)["data/value"] = np.arange(26.0)
    back = rs.convert(path, tmp_path / "back", workers=1)
    assert "has changed since" in capsys.readouterr().out
    assert_same(back[1]["value"], np.arange(9.0, 12.0))


@every_format
@pytest.mark.parametrize("name", ["next_obs", "next_obs/pixels"])
def test_any_column_may_have_a_final_row(tmp_path, format, name):
    columns = {"obs": np.arange(5.0), "action": np.ones(5), "time": np.arange(5), name: np.arange(6.0)}
    episodes = [(columns, {}, {})]
    assert_holds(converted(exported(tmp_path, write(tmp_path / "s", episodes), format)), episodes)


def ragged_episodes(lengths):
    rng, episodes = np.random.default_rng(0), usual_episodes(lengths)
    for (columns, _, history), length in zip(episodes, lengths, strict=True):
        columns["points"] = [rng.random((n, 3), "f4") for n in rng.integers(0, 6, length + 1)]
        columns["robot/hits"] = [rng.random(n) > 0.5 for n in rng.integers(0, 12, length)]
        columns["even"] = [np.arange(4, dtype="u8") + np.uint64(2**63)] * length
        columns["none"] = [np.zeros((0, 2), "f2")] * length
        history["points"] = [rng.random((n, 3), "f4") for n in (2, 0)]
    return episodes


@pytest.mark.parametrize("format", ["npz", "series", "parquet", "zarr"])
@pytest.mark.parametrize("lengths", [(9, 3, 14), (3, 3), (1,)])
def test_rows_of_changing_length_come_back(tmp_path, format, lengths, monkeypatch):
    monkeypatch.setattr(storage, "SLICE_BYTES", 150_000)
    episodes, names = ragged_episodes(lengths), ["points", "robot/hits", "even", "none"]
    store = write(tmp_path / "s", episodes, ragged=names)
    back = converted(exported(tmp_path, store, format))
    assert back.schema == store.schema
    for episode, (columns, _, history) in zip(back, episodes, strict=True):
        for name in names:
            for found, rows in ((episode[name], columns[name]), (episode.history(name), history.get(name, []))):
                for row, wanted in zip(found, rows, strict=True):
                    assert_same(row, wanted)


def test_stock_readers_get_rows_of_changing_length(tmp_path):
    episodes = ragged_episodes((4, 3))
    store, clouds = write(tmp_path / "s", episodes, ragged=["even", "none"]), episodes[0][0]["points"]
    with np.load(exported(tmp_path, store, "npz") / "episode_000000.npz") as file:
        assert_same(np.split(file["items_points"], np.cumsum(file["points"]))[2], clouds[2])
    root = zarr.open_group(exported(tmp_path, store, "zarr"), mode="r")
    assert_same(np.split(root["items_points"][:], np.cumsum(root["data/points"][:]))[3], clouds[3])
    assert pq.read_table(exported(tmp_path, store, "parquet"))["points"][1].as_py() == clouds[1].tolist()


def test_minari_refuses_rows_of_changing_length_and_the_way_out_works(tmp_path):
    episodes = [({**c, "obs": c["obs"][1:]}, m, h) for c, m, h in ragged_episodes((4, 3))]
    store = write(tmp_path / "s", episodes, ragged=["even", "none"], attrs={"fps": 10})
    with pytest.raises(rs.SchemaError, match=r"'points' has rows of changing length.*Name the other columns"):
        rs.export(store, tmp_path / "out-v0", format="minari", stand_ins=True)
    assert not (tmp_path / "out-v0").exists()
    rs.export(store, tmp_path / "out-v0", format="minari", stand_ins=True, columns=["obs", "action", "reward"])
