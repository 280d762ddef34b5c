"""A state machine in which every codec, edit, copy and kind of window meets every other, against plain arrays."""

import itertools
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from faults.fault_data import SCALE
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rolloutstore as rs

pytest.importorskip("av")

LOSSY = ["jpeg", "video"]
CODECS = st.sampled_from(["auto", "lz4", "zstd", "raw", "keyframe", *LOSSY])
WINDOWS = [
    {"length": 1},
    {"length": 2, "burn_in": 1, "lookahead": 1, "stride": 2, "pad": True},
    {"length": 3, "pad": (1, 2)},
    {"length": 2, "start_at": "start", "burn_in": 1, "pad": True},
    {"length": 2, "starts": "ends"},
    {"length": None},
    {"length": 3, "join": True},
    {"length": 3, "join": True, "pad": True},
]
SAMPLERS = [rs.Shuffle, rs.Sequential, rs.Uniform, lambda: rs.Shuffle(buffer_bytes=3000), lambda: rs.Prioritized(1, 1)]


def to_go(reward):
    return {"to_go": np.cumsum(reward[::-1])[::-1]}


def best(to_go):
    return {"best": to_go.max()}


def brightness(cam):
    return {"light": cam.mean(axis=(1, 2, 3))}


def halved(reward):
    return {"reward": reward / 2}


class Machine(RuleBasedStateMachine):
    """The model has each episode's columns and values by their first names. A name is absent where it is missing."""

    def __init__(self):
        super().__init__()
        self.folder, self.numbers = Path(tempfile.mkdtemp()), itertools.count()
        self.path, self.model, self.random = self.folder / "s", {}, np.random.default_rng(0)
        self.camera, self.added, self.is_halved = "cam", set(), False

    def new_path(self, suffix=""):
        return self.folder / f"{next(self.numbers)}{suffix}"

    def frames(self, count):
        return self.random.integers(0, 256, (count, 2, 2, 3), np.uint8).repeat(16, 1).repeat(16, 2)

    def take_frames(self, id, frames, codec):
        """What a lossy codec made of them is the truth from now on."""
        stored = self.store.by_id(id)[self.camera][:]
        assert np.abs(stored.astype(int) - frames).mean() <= (20 if codec in LOSSY else 0)
        self.model[id]["cam"] = stored

    def forget(self, id, *names):
        for name in names:
            self.model[id].pop(name, None)

    @property
    def store(self):
        return rs.open(self.path)

    @initialize(codec=CODECS)
    def start(self, codec):
        self.append(codec, 3)

    @rule(codec=CODECS, count=st.integers(1, 3))
    def append(self, codec, count):
        episodes = []
        with rs.Writer(self.path, codec={self.camera: codec}, alignment="obs_first") as writer:
            for steps in self.random.integers(3, 8, count):
                columns = {
                    "reward": self.random.random(steps),
                    "start": np.arange(steps) % 2 == 0,
                    "t": np.arange(steps),
                }
                episodes.append((columns, self.frames(steps + 1)))
                writer.add({self.camera: episodes[-1][1], **columns})
        for id, (columns, frames) in zip(self.store.episodes["id"].to_pylist()[-count:], episodes, strict=True):
            self.model[id] = columns
            if self.is_halved:
                columns["recorded"] = columns.pop("reward")
            self.take_frames(id, frames, codec)

    @precondition(lambda self: len(self.model) > 2)
    @rule(data=st.data())
    def delete(self, data):
        id = data.draw(st.sampled_from(list(self.model)))
        self.store.delete(id)
        del self.model[id]

    @rule(data=st.data(), codec=CODECS)
    def update_frames(self, data, codec):
        id = data.draw(st.sampled_from(list(self.model)))
        frames = self.frames(len(self.model[id]["cam"]))
        self.store.update(id, {self.camera: frames}, codec=codec)
        self.take_frames(id, frames, codec)
        self.forget(id, "light")

    @rule(data=st.data())
    def update_rewards(self, data):
        id = data.draw(st.sampled_from(list(self.model)))
        self.model[id]["reward"] = self.random.random(len(self.model[id]["start"]))
        self.store.update(id, reward=self.model[id]["reward"])
        self.forget(id, "recorded", "to_go", "best")

    @rule(data=st.data(), label=st.integers(0, 9))
    def set_a_value(self, data, label):
        id = data.draw(st.sampled_from(list(self.model)))
        self.store.set_values("label", {id: label}).set_attrs(last=label)
        self.model[id]["label"] = label

    @rule()
    def rename(self):
        old, self.camera = self.camera, "cam" if self.camera == "wrist" else "wrist"
        self.store.rename_columns({old: self.camera})

    @rule(function=st.sampled_from([to_go, best, brightness]), replace=st.sampled_from([None, None, True]))
    def add_columns(self, function, replace):
        source, name = {to_go: ("reward", "to_go"), best: ("to_go", "best"), brightness: ("cam", "light")}[function]
        options = {"per": "step" if function is brightness else "episode", "replace": replace, "progress": False}
        options["inputs"] = [self.camera if source == "cam" else source]
        wanted = [episode for episode in self.model.values() if replace or name not in episode]
        if source == "to_go" and source not in self.added:
            return
        if any(source not in episode for episode in wanted):
            with pytest.raises(rs.UnknownColumnError, match="add_columns"):
                self.store.add_columns(function, **options)
            # What it finished before it met that episode may have been filled in.
            wanted = [e for id, e in self.model.items() if name not in e and name in self.store.by_id(id)]
            replace = None
        else:
            self.store.add_columns(function, **options)
            self.added.add(name)
        for episode in wanted:
            episode |= function(episode[source])
        for id in self.model if replace and name == "to_go" else ():
            self.forget(id, "best")

    @rule()
    def halve_the_rewards(self):
        self.store.add_columns(halved, inputs=["reward"], replace=not self.is_halved or None, progress=False)
        for id, episode in self.model.items():
            if not self.is_halved or "recorded" in episode:
                episode |= halved(episode.pop("recorded" if self.is_halved else "reward"))
                self.forget(id, "to_go", "best")
        self.is_halved = True

    @precondition(lambda self: "light" in self.added)
    @rule()
    def drop(self):
        self.store.drop_columns("light")
        self.added.remove("light")
        for id in self.model:
            self.forget(id, "light")

    @rule()
    def compact(self):
        rs.compact(self.path, grace=0)

    @rule(codec=st.sampled_from([None, "zstd", "keyframe"]))
    def go_on_with_a_saved_copy(self, codec):
        self.path = self.store.save(self.new_path(), codec=codec).path
        shutil.rmtree(self.folder / "pushed", ignore_errors=True)

    @rule(go_on=st.booleans())
    def push_and_pull(self, go_on):
        rs.push(self.path, self.folder / "pushed")
        rs.pull(self.folder / "pushed", pulled := self.new_path())
        self.check(rs.open(pulled))
        self.path = pulled if go_on else self.path

    @rule(kind=st.sampled_from(["npz", "parquet", "zarr"]))
    def export_and_convert_back(self, kind):
        store, path = self.store, self.new_path("" if kind == "npz" else f".{kind}")
        if any(name not in episode for name in store.schema for episode in store):
            with pytest.raises(rs.SchemaError, match="add_columns"):
                rs.export(store, path, format=kind)
            return
        rs.export(store, path, format=kind)
        back = rs.convert(path, self.new_path(), rename={self.camera: self.camera}, progress=False, workers=1)
        for episode, wanted in zip(back, self.model.values(), strict=True):
            self.check_episode(episode, wanted)

    @rule(geometry=st.sampled_from(WINDOWS), sampler=st.sampled_from(SAMPLERS), taken=st.integers(0, 3))
    def load_and_resume(self, geometry, sampler, taken):
        names = [name for name in ("t", "cam", "reward", "to_go") if all(name in e for e in self.model.values())]
        if geometry.get("join") and isinstance(sampler(), rs.Prioritized):
            sampler = rs.Lanes if "pad" not in geometry else rs.Uniform

        def make():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*give no window")
                fields = {name: self.camera if name == "cam" else name for name in names}
                windows = rs.Windows(self.store, **geometry, fields=fields)
            loader = rs.Loader(windows, 2, sampler=sampler(), output="numpy", threads=0)
            return loader, itertools.chain.from_iterable(itertools.repeat(loader))

        (first, batches), (second, resumed) = make(), make()
        list(itertools.islice(batches, taken))
        second.load_state_dict(first.state_dict())
        for batch, again in itertools.islice(zip(batches, resumed, strict=False), 3):
            np.testing.assert_equal(again, batch)
            self.check_batch(batch, names, geometry.get("join"))

    def check_batch(self, batch, names, is_joined):
        assert batch["_learn"].any(axis=1).all()
        for row, time in zip(*np.nonzero(batch["_mask"]), strict=True):
            id = batch["_episode"][(row, time) if is_joined else row]
            step = batch["t"][row, time] if is_joined else batch["_start"][row] + time
            for name in names:
                np.testing.assert_array_equal(batch[name][row, time], self.model[id][name][step])

    def check_episode(self, episode, wanted):
        found = {"cam" if name == self.camera else name: episode[name][:] for name in episode} | episode.meta
        np.testing.assert_equal(found, {name: rows for name, rows in wanted.items() if name != "recorded"})

    def check(self, store):
        assert store.episodes["id"].to_pylist() == list(self.model)
        for episode in store:
            self.check_episode(episode, self.model[episode.id])
            for name in store.schema.keys() - episode.keys():
                with pytest.raises(rs.UnknownColumnError, match="add_columns"):
                    episode[name][0]

    @invariant()
    def the_store_holds_the_model(self):
        if self.model:
            self.check(self.store)

    def teardown(self):
        try:
            if self.model:
                self.store.verify()
        finally:
            shutil.rmtree(self.folder)


def test_features_work_together():
    options = settings(max_examples=12 * SCALE, stateful_step_count=20, phases=[Phase.generate])  # shrinking takes long
    run_state_machine_as_test(Machine, settings=options)
