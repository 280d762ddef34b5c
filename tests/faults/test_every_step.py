"""Each step of each change fails in turn. The store is then as before or as after, and can go on."""

import errno
import itertools
import os
import random
import shutil
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple
from unittest.mock import patch

import pytest
from faults.fault_data import SCALE, add, add_columns, contents, give_bonus, leftovers, write
from faults.fault_disk import ALLOCATING, Platter, intercepted, read_tree, write_tree

import rolloutstore as rs
from rolloutstore.format import manifest
from rolloutstore.writing import compaction, garbage


class Case(NamedTuple):
    prepare: Callable
    change: Callable  # of the path; returning acknowledges it
    before: dict
    after: dict


def plain(*keys, version=None):
    return {key: (key, version) for key in keys}


def two_segments(path):
    write(path, [[0], [1, 2]])


def partly_evicted(path):
    write(path, [[0, 1], [2]], capacity=7)


def encoded(path):
    add_columns(write(path, [[0, 1]]))


def labelled(path):
    two_segments(path)
    rs.open(path).set_values("label", {0: 7, 2: 8})


def partly_deleted(path):
    rs.open(write(path, [[0, 1, 2]])).delete(1)


def paged(path):
    with patch.object(manifest, "PAGE_SEGMENTS", 1):
        write(path, [[0, 1], [2]])


def label_episodes(path):
    rs.open(path).add_columns(lambda key: {"label": key + 7}, inputs=["key"], per="episode", progress=False)


LABELLED = {0: (0, None, ("label", 7)), 1: (1, None), 2: (2, None, ("label", 8))}
CASES = {
    "delete": Case(two_segments, lambda path: rs.open(path).delete([0, 2]), plain(0, 1, 2), plain(1)),
    "reclaim": Case(partly_deleted, compaction.compact, plain(0, 2), plain(0, 2)),
    "update": Case(
        two_segments, lambda path: give_bonus(path, 1, 5), plain(0, 1, 2), plain(0, 2) | {1: (1, None, ("bonus", 5))}
    ),
    "set_values": Case(
        two_segments, lambda path: rs.open(path).set_values("label", {0: 7, 2: 8}), plain(0, 1, 2), LABELLED
    ),
    "rename": Case(
        labelled,
        lambda path: rs.open(path).rename_columns({"note": "remark", "label": "mark"}),
        LABELLED,
        {0: (0, None, ("mark", 7), "remark"), 1: (1, None, "remark"), 2: (2, None, ("mark", 8), "remark")},
    ),
    "add_values": Case(
        two_segments, label_episodes, plain(0, 1, 2), {key: (key, None, ("label", key + 7)) for key in range(3)}
    ),
    "pages": Case(paged, lambda path: write(path, [[3]], capacity=12), plain(0, 1, 2), plain(1, 2, 3)),
    "create": Case(lambda path: None, lambda path: write(path, [[0]]), {}, plain(0)),
    "commit": Case(lambda path: write(path, [[0]]), lambda path: write(path, [[1, 2]]), plain(0), plain(0, 1, 2)),
    "evict": Case(two_segments, lambda path: write(path, [[3]], capacity=9), plain(0, 1, 2), plain(2, 3)),
    "merge": Case(two_segments, lambda path: write(path, [[3]]), plain(0, 1, 2), plain(0, 1, 2, 3)),
    "compact": Case(partly_evicted, compaction.compact, plain(1, 2), plain(1, 2)),
    "add_columns": Case(two_segments, add_columns, plain(0, 1, 2), plain(0, 1, 2, version=1)),
    "replace_columns": Case(
        encoded, lambda path: add_columns(path, 2, replace=True), plain(0, 1, version=1), plain(0, 1, version=2)
    ),
    "drop_columns": Case(
        encoded, lambda path: rs.open(path).drop_columns(["code", "flipped"]), plain(0, 1, version=1), plain(0, 1)
    ),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    CASES[request.param].prepare(tmp_path / "disk" / "s")
    # Deleting is then a step of every change.
    monkeypatch.setattr(garbage, "GRACE_SECONDS", 0)
    monkeypatch.setattr(garbage, "COLLECT_EVERY_SECONDS", 0)
    if request.param == "pages":
        monkeypatch.setattr(manifest, "PAGE_SEGMENTS", 1)
    if request.param == "merge":
        monkeypatch.setattr(compaction, "FAN_IN", 3)
    return CASES[request.param]


class Inspector:
    """Checks a disk's state, unless it has checked one that differs only in the writers' scratch files."""

    def __init__(self, case, folder):
        self._case, self._folder, self._seen = case, folder, []

    def state_of(self, tree):
        store = tree.get("s", {})
        essence = {name: bool(part) if name == "tmp" or name.endswith(".new") else part for name, part in store.items()}
        essence.pop("history", None)  # no reader needs it
        for known, state in self._seen:
            if known == essence:
                return state
        path = write_tree(self._folder, tree) / "s"
        state = {}
        if self._case.before or "manifest.json" in store:
            state = contents(rs.open(path))
            rs.open(path).verify()
        assert state in (self._case.before, self._case.after)
        if state != self._case.after or self._case.before == self._case.after:
            self._case.change(path)
            assert contents(rs.open(path)) == self._case.after
        garbage.collect(path)
        assert not leftovers(path)
        rs.open(path).verify()
        shutil.rmtree(self._folder)
        self._seen.append((essence, state))
        return state


def run_and_cut(case, folder, skipped_sync=None):
    """The disk after a death or a power loss at each step, and after a power loss once the change is acknowledged."""
    images, rng, syncs = [], random.Random(0), itertools.count()
    orders = SCALE if case.before else 20  # a store's creation is small enough for many
    with closing(Platter(folder)) as platter:

        def cut(kind):
            images.extend([read_tree(folder), platter.after_power_loss()])
            images.extend(platter.after_power_loss(rng) for _ in range(orders if kind in ("fsync", "replace") else 0))

        def sync(descriptor):
            if next(syncs) != skipped_sync:
                platter.sync(descriptor)

        with intercepted(cut if skipped_sync is None else lambda kind: None, sync):
            case.change(folder / "s")
        return images, platter.after_power_loss()


def test_death_and_power_loss(case, tmp_path):
    images, acknowledged = run_and_cut(case, tmp_path / "disk")
    inspector = Inspector(case, tmp_path / "image")
    states = [inspector.state_of(image) for image in images]
    print(f"{len(images)} disk images")
    assert case.before in states and case.after in states
    assert inspector.state_of(acknowledged) == case.after


def test_the_power_loss_model_misses_no_fsync_of_a_commit(tmp_path):
    case, noticed = CASES["commit"], []
    for skipped in range(11):
        folder = tmp_path / str(skipped)
        folder.mkdir()
        case.prepare(folder / "s")
        _, image = run_and_cut(case, folder, skipped)
        try:
            noticed.append(Inspector(case, tmp_path / f"image{skipped}").state_of(image) != case.after)
        except rs.CorruptStoreError:
            noticed.append(True)
    # The first is of the store's parent folder, which was durable already.
    assert noticed == [False] + [True] * 10


def test_collection_first_makes_a_dead_writers_commit_durable(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    two_segments(path := folder / "s")
    with closing(Platter(folder)) as platter:

        def all_but_the_root(descriptor):
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                platter.sync(descriptor)

        with intercepted(lambda kind: None, all_but_the_root):
            write(path, [[3]], capacity=9)
        with intercepted(lambda kind: None, platter.sync):
            garbage.collect(path, 0)
        assert contents(rs.open(write_tree(tmp_path / "image", platter.after_power_loss()) / "s")) == plain(2, 3)


@pytest.mark.parametrize("fault", ["error", "full disk", "interrupt"])
def test_a_failure_at_each_step(case, fault, tmp_path):
    start, inspector = read_tree(tmp_path / "disk"), Inspector(case, tmp_path / "image")
    # A full disk at a step that allocates nothing is one at the next. The quick form samples the steps.
    stride = {"error": 2, "full disk": 3, "interrupt": 7}[fault] if SCALE == 1 else 1
    for failing in itertools.count(0, stride):
        steps = []

        def fail(kind, steps=steps, failing=failing):
            if fault == "full disk" and kind not in ALLOCATING:
                return
            steps.append(kind)
            if fault == "full disk" and len(steps) > failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            if fault != "full disk" and len(steps) == failing + 1:
                raise KeyboardInterrupt if fault == "interrupt" else OSError(errno.EIO, "Input/output error")

        folder, outcome = write_tree(tmp_path / "work", start), None
        with warnings.catch_warnings(), intercepted(fail):
            warnings.simplefilter("ignore", rs.RolloutStoreWarning)
            try:
                case.change(folder / "s")
            except (rs.StorageError, KeyboardInterrupt) as error:
                outcome = str(error) + "".join(getattr(error, "__notes__", ()))
        state = inspector.state_of(read_tree(folder))
        shutil.rmtree(folder)
        if outcome is None or "may not survive" in outcome:
            assert state == case.after, steps
        elif "not stored" in outcome:
            assert state == case.before, steps
        if len(steps) <= failing:
            break
    print(f"{failing} steps, {fault}")
    assert failing >= 6


def test_a_writer_goes_on_after_a_failed_commit(tmp_path):
    path, expected = tmp_path / "s", []
    with rs.Writer(path) as writer, warnings.catch_warnings():
        warnings.simplefilter("ignore", rs.RolloutStoreWarning)
        for key in range(42):
            steps = itertools.count()

            def fail(kind, steps=steps, key=key):
                if next(steps) == key:
                    raise OSError(errno.EIO, "Input/output error")

            add(writer, key)
            try:
                with intercepted(fail):
                    writer.commit()
                expected.append(key)
            except rs.StorageError as error:
                assert error.errno == errno.EIO
                expected += [key] * ("not stored" not in str(error))
        assert [file.name for file in (path / "tmp").glob("*/*")] == ["alive"]
    assert [key for key, _ in contents(rs.open(path)).values()] == expected
    assert 2 < len(expected) < 30
