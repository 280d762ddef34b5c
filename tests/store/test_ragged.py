"""Rows of changing length, against the lists of arrays that were written."""

import json
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import rolloutstore as rs
from rolloutstore.kernel import backend

COUNTS = [[5, 0, 9, 7, 1], [300, 2, 40, 0], [3, 3, 3], [0, 0]]


def clouds(counts, seed=0, dtype="f4", item=(3,)):
    random = np.random.default_rng(seed)
    if dtype == "?":
        return [random.random((count, *item)) < 0.5 for count in counts]
    return [(random.random((count, *item)) * 100).astype(dtype) for count in counts]


EPISODES = [clouds(counts, seed) for seed, counts in enumerate(COUNTS)]


def write(path, episodes=EPISODES):
    """`points` has a final row, and `colour` belongs to each point."""
    with rs.Writer(path) as writer:
        for points in episodes:
            steps = len(points) - 1
            writer.add({"points": points, "colour": [2 * row[:, 0] for row in points], "action": np.arange(steps)})
            writer.commit()
    return rs.open(path)


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "s")


def assert_rows(found, wanted):
    assert isinstance(found, list)
    for row, truth in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(row, truth, strict=True)


def assert_holds(store, episodes, name="points"):
    store.verify()
    for episode, wanted in zip(store, episodes, strict=True):
        assert_rows(episode[name][:], wanted)


@pytest.mark.parametrize(("dtype", "item"), [("f4", (3,)), ("u1", ()), ("?", (3,)), ("?", ()), ("f2", (2, 2))])
def test_rows_come_back_and_stock_arrow_reads_lists(tmp_path, dtype, item):
    rows = clouds([3, 0, 11, 1], dtype=dtype, item=item)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"points": rows[1:]}, history={"points": rows[:1]})
    store = rs.open(tmp_path / "s")
    assert store.schema["points"].shape == (None, *item)
    assert_rows(store[0].history("points") + store[0]["points"][:], rows)
    segment = json.loads((store.path / "manifest.json").read_text())["segments"][0]
    table = pa.ipc.open_file(
        store.path / "segments" / segment["name"] / segment["columns"]["points"]["file"]
    ).read_all()
    assert table["points"].to_pylist() == [row.tolist() for row in rows]
    assert store.to_arrow("points")["points"].to_pylist() == [row.tolist() for row in rows[1:]]


def test_indexing(store):
    points, wanted = store[0]["points"], EPISODES[0]
    assert_rows([points[2], points[-1], *points[[3, 0]], *points], [wanted[i] for i in (2, 4, 3, 0)] + wanted)
    assert_rows(points[2:4, :2], [row[:2] for row in wanted[2:4]])
    assert_rows(store.rows("points", episodes=[1, 0], steps=[2, 3]), [EPISODES[1][2], wanted[3]])
    points[0][:] = 0
    assert_holds(store, EPISODES)
    assert_rows(list(pickle.loads(pickle.dumps(points))), wanted)


def test_a_writer_takes_steps_lists_and_stored_episodes(store, tmp_path):
    with rs.Writer(tmp_path / "t", ragged="points") as writer:
        writer.add({"points": np.stack(EPISODES[2])})
        with writer.episode() as episode:
            for row in [[], *EPISODES[0]]:
                episode.step(points=row)
            with pytest.raises(rs.SchemaError, match="Only its length"):
                episode.step(points=np.ones((2, 4), "f4"))
        writer.add({"points": [[[1, 2, 3]], []]})
        writer.add({"points": store[1]["points"]})
    empty = np.zeros((0, 3), "f4")
    wanted = [EPISODES[2], [empty, *EPISODES[0]], [np.float32([[1, 2, 3]]), empty], EPISODES[1]]
    assert_holds(rs.open(tmp_path / "t"), wanted)


def test_a_column_that_began_with_one_length_says_how_to_declare_it(tmp_path):
    with pytest.raises(rs.SchemaError, match=r"ragged=\['points'\]"):
        write(tmp_path / "s", EPISODES[2::-1])
    with rs.Writer(tmp_path / "t") as writer, pytest.raises(rs.SchemaError, match="Only that axis"):
        writer.add({"points": [np.ones((2, 3)), np.ones((3, 4))]})


def test_edits_compaction_copies_and_transfers(store, tmp_path):
    new = clouds([1, 2, 3, 4], 9)
    store = store.delete(2).update(1, points=[row.astype("f8") for row in new]).rename_columns({"colour": "c"})
    wanted = [EPISODES[0], new, EPISODES[3]]
    rs.push(store, tmp_path / "pushed")
    cached = rs.open(tmp_path / "pushed", cache_dir=tmp_path / "cache")
    for result in (store, store.save(tmp_path / "copy", codec="zstd"), cached, rs.compact(store, grace=0)):
        assert_holds(result, wanted)
    assert len(list(store.path.glob("segments/*"))) == 1


def test_damage_is_found_and_costs_only_its_episodes(tmp_path):
    episodes = [clouds([30_000, 20_000], seed) for seed in range(3)]
    store = rs.compact(write(tmp_path / "s", episodes), grace=0)
    (file,) = store.path.glob("segments/*/points.arrow")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(rs.CorruptStoreError):
        rs.open(store.path)[1]["points"][:]
    assert rs.repair(store.path).lost_episodes == [1]
    assert_holds(rs.open(store.path), episodes[::2])


@pytest.mark.parametrize("per", ["step", "episode"])
def test_add_columns_takes_and_gives_lists(store, per):
    def high(points):
        return {"high": [row[row[:, 2] > 50] for row in points], "size": [len(row) for row in points]}

    for _ in range(2):
        store = store.add_columns(high, inputs=["points"], per=per, batch_size=2, ragged="high", progress=False)
        store = store.update(0, points=EPISODES[0])
    store = store.add_columns(high, inputs=["points"], per=per, batch_size=2, ragged="high", progress=False)
    assert_holds(store, [high(points)["high"] for points in EPISODES], "high")
    assert [list(episode["size"]) for episode in store] == COUNTS


def test_statistics_are_over_the_items(store):
    items, stats = np.concatenate(sum(EPISODES, [])), store.stats("points", quantiles=[0.5])  # noqa: RUF017
    assert stats.count == len(items)
    np.testing.assert_allclose([stats.mean, stats.quantiles[0.5]], [items.mean(0), np.median(items, 0)], rtol=1e-5)


def assert_served(batch, name, change=lambda row: row, fill=0, ahead=0):
    served, counts = np.asarray(batch[name]), np.asarray(batch[f"_count/{name}"])
    assert served.shape[2] == counts.max()
    for window, time in np.ndindex(counts.shape):
        rows, step = EPISODES[int(batch["_episode"][window])], int(batch["_start"][window]) + time + ahead
        wanted = change(rows[step]) if step < len(rows) else np.zeros((0, 3))
        np.testing.assert_allclose(served[window, time, : counts[window, time]], wanted, rtol=1e-5, atol=1e-5)
        assert (served[window, time, counts[window, time] :] == fill).all()


@pytest.mark.parametrize("size", [1, 3])
def test_batches_are_padded_to_their_longest_row(store, kernel, size):
    normalizer = store.stats("points").standard()
    fields = {"p": "points", "n": rs.Field("points", normalize=normalizer, fill=-9)}
    windows = rs.Windows(store, 3, pad=True, fields=fields)
    items = torch.utils.data.DataLoader(list(windows), size, collate_fn=windows.collate)
    for batch in [*rs.Loader(windows, size), *rs.Loader(windows, size, output="numpy"), windows[:], *items]:
        assert_served(batch, "p")
        assert_served(batch, "n", normalizer, -9)
    assert_served(rs.Windows(store, fields={"next": rs.Next("points")})[:], "next", ahead=1)


def test_items_samples_distinct_items_by_the_seed_and_alike_in_all_fields(store, kernel):
    fields = {"p": rs.Field("points", items=32, fill=-1), "c": rs.Field("colour", items=32, dtype="f8", fill=-2)}
    windows = rs.Windows(store[1:2], 3, fields=fields)

    def batches(**options):
        return list(islice(rs.Loader(windows, 50, sampler=rs.Uniform(), output="numpy", **options), 8))

    served = batches()
    np.testing.assert_equal(batches(threads=0, prefetch=0), served)
    points, colours = (np.concatenate([batch[name] for batch in served]) for name in "pc")
    assert not np.array_equal(batches(seed=1)[0]["p"], served[0]["p"]) and (colours == 2 * points[..., 0]).all()
    assert (served[0]["_count/p"] == [32, 2, 32]).all() and (points[:, 1, :2] == EPISODES[1][1]).all()
    numbers = {point.tobytes(): number for number, point in enumerate(EPISODES[1][0])}
    picks = np.array([[numbers[point.tobytes()] for point in cloud] for cloud in points[:, 0]])
    assert all(len(set(row)) == 32 for row in picks.tolist())
    times = np.bincount(picks.ravel(), minlength=300)  # binomial, with a mean of 42.7 and a deviation of 6.2
    assert 5 < times.std() < 7.4 and times.min() > 15


def test_every_kernel_picks_the_same_items(store, kernel):
    windows = rs.Windows(store[1:2], 3, fields=[rs.Field("colour", items=39)])
    picked = next(iter(rs.Loader(windows, 1, output="numpy")))
    backend.select("numpy")
    np.testing.assert_equal(next(iter(rs.Loader(windows, 1, output="numpy"))), picked)


@pytest.mark.parametrize("items", [None, 4])
def test_a_mix_with_a_source_that_lacks_the_rows(store, items):
    sources = {
        "a": rs.Windows(store[:1], fields=[rs.Field("points", items=items)]),
        "b": rs.Windows(store, fields=["action"]),
    }
    batch = next(iter(rs.Loader(rs.Mix(sources), 64, output="numpy")))
    wanted = np.minimum(np.take(COUNTS[0], batch["_start"]), items or 99) * (batch["_source"] == 0)
    assert (batch["_count/points"][:, 0] == wanted).all() and (
        batch["points"].any(axis=3).sum(axis=2)[:, 0] == wanted
    ).all()
