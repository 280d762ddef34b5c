"""The drop-in datasets, against a loader that reads the npz files itself."""

import multiprocessing
import os
import pickle
import re
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rolloutstore as rs
from rolloutstore.compat import RolloutObservationDataset, RolloutSequenceDataset

# Importable by a spawned worker, which a function of this module is not.
TRANSPOSE = partial(np.transpose, axes=(0, 3, 1, 2))


def record(root, thread, number, steps, seed=0):
    random = np.random.default_rng([thread, number, seed])
    (root / f"thread_{thread}").mkdir(parents=True, exist_ok=True)
    np.savez(
        root / f"thread_{thread}/rollout_{number}.npz",
        observations=random.integers(0, 256, (steps, 20, 20, 3), np.uint8),
        actions=random.normal(size=(1001, 3)),
        rewards=random.normal(size=steps),
        terminals=np.arange(steps) == steps - 1,
    )


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = tmp_path / "datasets/carracing"
    for thread in (0, 2, 10):
        for number, steps in ((0, 9), (2, 5), (10, 12)):
            record(root, thread, number, steps + thread)
    yield root
    for folder in (root.parent, *root.parent.glob("*.rollouts")):
        folder.chmod(0o755)


@pytest.fixture
def permissions(monkeypatch):
    """The superuser may write anywhere, so for it the system's refusals are imitated."""
    if os.geteuid():
        return
    real_open = os.open

    def may_write(path):
        return bool(os.stat(path).st_mode & 0o200)

    def refusing_open(path, flags, *rest, **options):
        if flags & os.O_CREAT and not may_write(os.path.dirname(path)):
            raise PermissionError(13, "Permission denied", path)
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing_open)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK or may_write(path))


def rollouts(root, train, held_out):
    files = sorted(root.glob("*/*.npz"), key=lambda p: list(map(int, re.findall(r"\d+", str(p.relative_to(root))))))
    cut = len(files) - held_out
    return [dict(np.load(file)) for file in (files[:cut] if train else files[cut:])]


def sequences(root, length, train=True, held_out=2):
    items = []
    for data in rollouts(root, train, held_out):
        for s in range(len(data["rewards"]) - length):
            frames = TRANSPOSE(data["observations"][s : s + length + 1].astype(np.float32))
            rest = [data[key][s + 1 : s + length + 1].astype(np.float32) for key in ("actions", "rewards", "terminals")]
            items.append((frames[:-1], *rest, frames[1:]))
    return items


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    for item, truth in zip(found, expected, strict=True):
        assert type(item) is type(truth)
        for got, wanted in zip(item, truth, strict=True) if isinstance(truth, tuple) else [(item, truth)]:
            np.testing.assert_array_equal(got, wanted, strict=True)


def assert_reads_the_folder(root):
    for train in (True, False):
        assert_same(RolloutSequenceDataset(root, 4, TRANSPOSE, 200, train, 2), sequences(root, 4, train))


def listing(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("form", ["folder", "path", "store"])
def test_items_are_the_original_ones(root, tmp_path, form, train):
    store = None if form == "folder" else rs.convert(root, tmp_path / "own", progress=False)
    given = {"folder": f"{root}/", "path": tmp_path / "own", "store": store}[form]
    for length in (1, 4):
        dataset = RolloutSequenceDataset(given, length, TRANSPOSE, buffer_size=1, train=train, num_val_rollouts=2)
        dataset.load_next_buffer()
        assert_same(dataset, sequences(root, length, train))
    frames = [frame[::-1] for data in rollouts(root, train, 2) for frame in data["observations"]]
    dataset = RolloutObservationDataset(given, np.flipud, train=train, num_val_rollouts=2)
    assert_same(dataset, frames)
    assert_same([dataset[-1], dataset[np.int64(3)], dataset[torch.tensor(1)]], [frames[-1], frames[3], frames[1]])
    assert_same(dataset.__getitems__([5, 0, 5]), [frames[5], frames[0], frames[5]])


def test_a_short_episode_costs_no_other_its_items(root):
    record(root, 0, 1, 2)
    record(root, 0, 3, 4)
    with pytest.warns(rs.RolloutStoreWarning, match="2 "):
        assert_same(RolloutSequenceDataset(root, 4, TRANSPOSE, num_val_rollouts=2), sequences(root, 4))


def test_the_last_600_are_the_default_test_split(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(603):
            writer.add({"obs": np.array([number])})
    assert list(RolloutObservationDataset(tmp_path / "s", int)) == [0, 1, 2]
    assert list(RolloutObservationDataset(tmp_path / "s", int, train=False)) == list(range(3, 603))
    assert len(RolloutObservationDataset(tmp_path / "s", None, num_val_rollouts=0)) == 603


@pytest.mark.parametrize(("alignment", "final"), [("obs_first", 0), ("obs_first", 1), (None, 1)])
def test_an_action_lies_between_its_observations_in_an_obs_first_store(tmp_path, alignment, final):
    steps = np.arange(5)
    with rs.Writer(tmp_path / "s", alignment=alignment) as writer:
        writer.add({"obs": np.arange(5 + final), "action": steps, "reward": steps, "done": steps == 4})
    dataset = RolloutSequenceDataset(tmp_path / "s", 2, None, num_val_rollouts=0)
    starts = [np.array([s, s + 1], np.float32) for s in range(3 + final)]
    assert_same(dataset, [(t, t, t, (t == 4).astype(np.float32), t + 1) for t in starts])


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_dataloader_serves_every_item_once(root, context):
    dataset = RolloutSequenceDataset(root, 4, TRANSPOSE, num_val_rollouts=2)
    assert len(pickle.dumps(dataset)) < 3000
    loader = DataLoader(dataset, 16, shuffle=True, num_workers=1 if context else 0, multiprocessing_context=context)
    items = [item for batch in loader for item in zip(*(part.numpy() for part in batch), strict=True)]
    assert_same(*(sorted(side, key=lambda item: item[2][0]) for side in (items, sequences(root, 4))))


def test_a_dataloader_respects_a_subclass(root):
    class Brightness(RolloutObservationDataset):
        def __getitem__(self, index):
            return super().__getitem__(index).mean()

    batch = next(iter(DataLoader(Brightness(root, None, num_val_rollouts=2), 3)))
    assert batch.tolist() == [frame.mean() for frame in rollouts(root, True, 2)[0]["observations"][:3]]


def test_a_folder_is_converted_once_and_never_changed(root, capsys):
    (root / "config.json").write_text('{"seed": 1}')
    before = listing(root)
    RolloutObservationDataset(root, None, num_val_rollouts=2)
    assert f"into '{root}.rollouts'" in capsys.readouterr().out
    stored = listing(root.parent)
    assert_reads_the_folder(root)
    assert capsys.readouterr().out == ""
    assert listing(root) == before and listing(root.parent) == stored


def test_a_folder_that_gains_and_loses_files_is_followed(root):
    early, expected = RolloutSequenceDataset(root, 4, TRANSPOSE, num_val_rollouts=2), sequences(root, 4)
    record(root, 0, 1, 8)
    record(root, 10, 3, 8)
    assert_reads_the_folder(root)
    (root / "thread_10/rollout_10.npz").unlink()
    assert_reads_the_folder(root)
    assert_same(early, expected)
    assert len(rs.open(f"{root}.rollouts")) == 11


def test_files_recorded_anew_are_never_served_stale(root):
    assert_reads_the_folder(root)
    record(root, 0, 0, 9, seed=1)
    with pytest.raises(rs.SourceError, match=r"(?s)carracing\.rollouts.*changed.*rollout_0"):
        RolloutObservationDataset(root, None, num_val_rollouts=2)
    shutil.rmtree(f"{root}.rollouts")
    assert_reads_the_folder(root)


@pytest.mark.parametrize(
    "executor", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))]
)
def test_many_may_build_datasets_at_once(root, executor, capfd):
    with executor(4) as pool:
        built = [pool.submit(RolloutSequenceDataset, root, 4, TRANSPOSE, 200, i % 2 == 0, 2) for i in range(4)]
    for i, future in enumerate(built):
        assert_same(future.result(), sequences(root, 4, i % 2 == 0))
    assert capfd.readouterr().out.count("Later runs reuse it") == 1
    assert len(rs.open(f"{root}.rollouts")) == 9


@pytest.mark.usefixtures("permissions")
def test_a_read_only_parent_sends_the_store_to_the_cache(root, tmp_path):
    root.parent.chmod(0o555)
    assert_reads_the_folder(root)
    assert os.listdir(root.parent) == ["carracing"]
    assert len(rs.open(next((tmp_path / "cache/rolloutstore").glob("carracing-*.rollouts")))) == 9


@pytest.mark.usefixtures("permissions")
def test_a_read_only_store_serves_until_the_folder_grows(root, tmp_path):
    rs.convert(root, f"{root}.rollouts", progress=False).path.chmod(0o555)
    root.parent.chmod(0o555)
    assert_reads_the_folder(root)
    assert not (tmp_path / "cache").exists()
    record(root, 0, 1, 8)
    assert_reads_the_folder(root)


@pytest.mark.parametrize("occupant", ["files", "other options", "written"])
def test_something_else_beside_the_folder_is_left_alone(root, tmp_path, monkeypatch, occupant):
    beside = root.with_suffix(".rollouts")
    if occupant == "files":
        shutil.copytree(root, beside)
    elif occupant == "other options":
        rs.convert(root, beside, resize=8, progress=False)
    else:
        with rs.Writer(beside) as writer:
            writer.add({"obs": [1]})
    before = listing(beside)
    assert_reads_the_folder(root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "thread_0/rollout_0.npz"))
    with pytest.raises(rs.StorageError, match="XDG_CACHE_HOME"):
        RolloutObservationDataset(root, None)
    assert listing(beside) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_val_rollouts": 600}, "has 9 episodes.*last 600.*num_val_rollouts"),
        ({"num_val_rollouts": 9}, "has 9 episodes"),
        ({"num_val_rollouts": 10, "train": False}, "has 9 episodes"),
        ({"num_val_rollouts": 0, "train": False}, "num_val_rollouts must be"),
        ({"seq_len": 0}, "seq_len must be"),
        ({"seq_len": 50}, "longest"),
        ({"transform": 32}, "transform must be"),
        ({"root": "no/such/folder"}, "no folder"),
    ],
)
def test_impossible_arguments_say_why(root, options, message):
    with pytest.raises(rs.RolloutStoreError, match=message):
        RolloutSequenceDataset(**{"root": root, "seq_len": 4, "transform": None, "num_val_rollouts": 2} | options)


def test_a_cut_off_file_is_named(root):
    (root / "thread_2/rollout_5.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(rs.SourceError, match=r"(?s)rollout_5\.npz.*pass the store as root"):
        RolloutObservationDataset(root, None, num_val_rollouts=2)
