"""Saving a view and merging stores."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from export.export_stores import ATTRS, assert_holds, rich_episodes, usual_episodes, write

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.writing import copy
from rolloutstore.writing.staging import new_path


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def compressor(store):
    return json.dumps(json.loads(next(store.path.glob("segments/*/obs.zarr/zarr.json")).read_text())["codecs"])


def test_a_saved_view_keeps_everything(tmp_path, monkeypatch):
    monkeypatch.setattr(copy, "SEGMENT_BYTES", 1)
    episodes = rich_episodes()
    del episodes[0][1]["goal"]
    saved = write(tmp_path / "a", episodes)[[2, 0, 2]].save(tmp_path / "new" / "b")
    assert_holds(saved, [episodes[2], episodes[0], episodes[2]])
    assert saved.episodes.select(["id", "source"]).to_pydict() == {
        "id": [0, 1, 2],
        "source": ["run/2.npz", "run/0.npz", "run/2.npz"],
    }
    assert (saved.alignment, saved.attrs, names(tmp_path / "new")) == ("obs_first", ATTRS, ["b"])
    saved.verify()


def test_the_codec_stays_unless_another_is_asked_for(tmp_path):
    store = write(tmp_path / "a", usual_episodes(), codec="zstd")
    assert "zstd" in compressor(store.save(tmp_path / "b"))
    assert "lz4" in compressor(store.save(tmp_path / "c", codec="lz4"))
    assert_holds(rs.open(tmp_path / "c"), usual_episodes())
    with pytest.raises(rs.ArgumentError, match="codec must be"):
        store.save(tmp_path / "d", codec="lzma")


def test_an_empty_view_keeps_the_schema_and_an_empty_folder_will_do(tmp_path):
    store = write(tmp_path / "a", usual_episodes())
    (tmp_path / "b").mkdir()
    saved = store[:0].save(tmp_path / "b")
    assert (len(saved), saved.schema) == (0, store.schema)


def test_the_command_merges_in_order(tmp_path):
    first, second = rich_episodes(), rich_episodes((4, 5), seed=1)
    second[0][1]["extra"] = 1.5
    paths = [write(tmp_path / "a", first).path, write(tmp_path / "b", second, attrs={"day": 2}).path, tmp_path / "c"]
    result = CliRunner().invoke(main, ["merge", *map(str, paths)])
    assert "5 episodes, 35 steps" in result.output
    assert_holds(rs.open(tmp_path / "c"), first + second)
    assert rs.open(tmp_path / "c").attrs == ATTRS | {"day": 2}


def test_an_added_column_can_be_filled_in_after_a_merge(tmp_path):
    def doubled(store):
        return store.add_columns(lambda reward: {"twice": 2 * reward}, inputs=["reward"], progress=False)

    plain, added = write(tmp_path / "a", usual_episodes()), doubled(write(tmp_path / "b", usual_episodes(seed=1)))
    merged = rs.merge([plain, added], tmp_path / "c")
    assert ["twice" in episode for episode in merged] == [False] * 3 + [True] * 3
    for episode, (columns, _, _) in zip(doubled(merged), usual_episodes() + usual_episodes(seed=1), strict=True):
        np.testing.assert_array_equal(episode["twice"], 2 * columns["reward"])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda columns, meta: columns.pop("reward"), {}, "'reward' is float64 in .*a', and missing in .*b'"),
        (lambda columns, meta: columns.update(more=columns["reward"]), {}, "'more' is float64 in .*b', and missing"),
        (lambda columns, meta: columns.update(obs=columns["obs"][:-1]), {}, "with a final row"),
        (lambda columns, meta: meta.update(task=1), {}, "b' does not fit.*'task'"),
        (lambda columns, meta: None, {"alignment": "action_first"}, "is action_first"),
    ],
)
def test_stores_that_do_not_fit_are_refused(tmp_path, change, options, message):
    other = usual_episodes((4,))
    change(*other[0][:2])
    with pytest.raises(rs.SchemaError, match=message):
        rs.merge([write(tmp_path / "a", usual_episodes()), write(tmp_path / "b", other, **options)], tmp_path / "c")
    assert names(tmp_path) == ["a", "b"]


def test_a_merge_says_nothing_false_of_its_episodes(tmp_path):
    first = write(tmp_path / "a", usual_episodes())
    second = write(tmp_path / "b", usual_episodes(), alignment=None, attrs={"env": "Other"})
    with pytest.raises(rs.SchemaError, match="alignment='obs_first'"):
        rs.merge([first, second], tmp_path / "c")
    merged = rs.merge([first, second], tmp_path / "c", alignment="obs_first")
    assert merged.alignment == "obs_first" and "env" not in merged.attrs
    assert merged.attrs["merged_attrs"] == [{"env": ATTRS["env"]}, {"env": "Other"}]
    named = [store.set_attrs(names={"action": order}) for store, order in ((first, ["x", "y"]), (second, ["y", "x"]))]
    with pytest.raises(rs.SchemaError, match="elements of 'action'"):
        rs.merge(named, tmp_path / "d", alignment="obs_first")


def robot(path, published, **others):
    """Its joints are sorted by name, as a bag's are. `published` is their order in the bag."""
    attrs = {"names": {"joints": ["a", "b", "c"]}}
    attrs |= {} if published == "abc" else {"published_names": {"joints": list(published)}}
    with rs.Writer(path, attrs=attrs) as writer:
        writer.add({"joints": np.zeros((4, 3)), **{name: np.zeros((4, size)) for name, size in others.items()}})
    return rs.open(path)


@pytest.mark.parametrize("orders", [("cab", "bca"), ("abc", "cab"), ("cab", "abc")])
@pytest.mark.parametrize(("command", "size"), [("command", 3), ("action", 4)])
def test_unnamed_commands_in_two_joint_orders_are_not_merged(tmp_path, orders, command, size):
    stores = [robot(tmp_path / order, order, **{command: size}) for order in orders]
    with pytest.raises(rs.SchemaError, match=f"another order.*'{command}'"):
        rs.merge(stores, tmp_path / "merged")
    named = [store.set_attrs(names=store.attrs["names"] | {command: list("abcd"[:size])}) for store in stores]
    assert len(rs.merge(named, tmp_path / "merged")) == 2


def test_a_merge_keeps_the_order_in_which_joints_were_published(tmp_path):
    first, second = (robot(tmp_path / name, "cab", action=3) for name in "ab")
    second = second.set_attrs(published_names=second.attrs["published_names"] | {"gripper": ["r", "l"]})
    merged = rs.merge([first, second], tmp_path / "merged")
    with pytest.raises(rs.ArgumentError, match="would subtract"):
        rs.Windows(merged, 2, fields={"action": rs.Relative("action", to="joints")})
    others = [robot(tmp_path / order, order, force=6) for order in ("cab", "bca")]
    assert rs.merge(others, tmp_path / "others").attrs["published_names"] == {"joints": list("cab")}


def test_nothing_is_overwritten(tmp_path):
    store = write(tmp_path / "a", usual_episodes())
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    for name in ("a", "file", "link"):
        with pytest.raises(rs.PathExistsError):
            store.save(tmp_path / name)
    with pytest.raises(rs.PathExistsError, match="already exists"), new_path(tmp_path / "late") as partial:
        partial.write_text("ours")
        with pytest.raises(rs.PathExistsError, match="Another run"):
            store.save(tmp_path / "late")
        (tmp_path / "late").write_text("mine")
    assert [(tmp_path / name).read_text() for name in ("file", "late")] == ["mine", "mine"]
    assert_holds(rs.open(tmp_path / "a"), usual_episodes())


def test_a_damaged_source_leaves_nothing(tmp_path):
    store = write(tmp_path / "a", usual_episodes())
    next(store.path.glob("segments/*/obs.zarr/c.*")).write_bytes(b"cut")
    with pytest.raises(rs.CorruptStoreError):
        store.save(tmp_path / "b")
    assert names(tmp_path) == ["a"]


KILLED = """
import os, sys
import rolloutstore as rs
from rolloutstore.writing import copy
copy.SEGMENT_BYTES, rewrite = 1, copy.rewrite
copy.rewrite = lambda episodes, *a, **k: os.kill(os.getpid(), 9) if 0 in episodes.ids else rewrite(episodes, *a, **k)
rs.open(sys.argv[1])[[2, 0]].save(sys.argv[2])
"""


def test_a_kill_leaves_no_store_and_the_next_run_tidies(tmp_path):
    store = write(tmp_path / "a", usual_episodes())
    assert subprocess.run([sys.executable, "-c", KILLED, store.path, tmp_path / "b"]).returncode == -signal.SIGKILL
    assert names(tmp_path) == [".b.partial", "a"]
    assert list(tmp_path.rglob("manifest.json")) == [store.path / "manifest.json"]
    assert_holds(store.save(tmp_path / "b"), usual_episodes())
    assert names(tmp_path) == ["a", "b"]
