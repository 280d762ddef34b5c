"""A state machine holds the store against a model in memory."""

import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from faults.fault_data import SCALE, add, add_columns, check_episode, episode_of, give_bonus, leftovers, length_of
from hypothesis import HealthCheck, settings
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
from rolloutstore.format import manifest
from rolloutstore.writing import compaction, garbage

WRITERS = st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "s"
        self.stored = {}  # id: (key, version of the added columns or None, *edits)
        self.waiting, self.writers = [[], []], []
        self.next_id = self.next_key = self.version = 0
        self.snapshots = []  # each with the model and the version of its time, and how often garbage had gone
        self.collections = self.edits = 0

    @initialize(capacity=st.sampled_from([None, 1, 12, 30, 90]), codec=st.sampled_from(["lz4", "zstd", "raw"]))
    def start(self, capacity, codec):
        self.capacity = capacity
        self.writers = [rs.Writer(self.path, capacity=capacity, codec=codec), rs.Writer(self.path, capacity=capacity)]
        self.follower = rs.open(self.path)
        self.append(0, 2, False, True)

    @rule(who=WRITERS, count=st.integers(1, 3), stepwise=st.booleans(), commit=st.sampled_from([True, True, False]))
    def append(self, who, count, stepwise, commit):
        for key in range(self.next_key, self.next_key + count):
            if stepwise:
                columns, extras = episode_of(key)
                with self.writers[who].episode(**extras) as episode:
                    for t in range(length_of(key)):
                        episode.step({name: rows[t] for name, rows in columns.items()})
                    episode.end(obs=columns["obs"][-1])
            else:
                add(self.writers[who], key)
            self.waiting[who].append(key)
        self.next_key += count
        if commit:
            self.commit(who)

    @rule(who=WRITERS, times=st.integers(2, 4))
    def act(self, who, times):
        for _ in range(times):
            self.append(who, 1, False, True)

    @rule(who=WRITERS)
    def refuse_an_episode(self, who):
        columns, extras = episode_of(0)
        columns["note"][-1] = None  # noticed only after the frames are written
        with pytest.raises(rs.SchemaError):
            self.writers[who].add(columns, **extras)

    @rule(who=WRITERS)
    def commit(self, who):
        self.writers[who].commit()
        for key in self.waiting[who]:
            self.stored[self.next_id], self.next_id = (key, None), self.next_id + 1
        self.waiting[who] = []
        while self.capacity and len(self.stored) > 1:
            if sum(length_of(key) for key, *_ in self.stored.values()) <= self.capacity:
                break
            del self.stored[min(self.stored)]

    @rule(at_once=st.booleans())
    def compact(self, at_once):
        rs.compact(self.path, grace=0 if at_once else None)
        self.collections += at_once

    @rule()
    def collect(self):
        garbage.collect(self.path, 0)
        self.collections += 1
        assert [path.parent.name for path in leftovers(self.path)] == ["tmp", "tmp"]

    @rule(replace=st.booleans())
    def encode(self, replace):
        has_columns = "code" in rs.open(self.path).schema
        self.version += replace or not has_columns
        add_columns(self.path, self.version, replace=replace or None, batch_size=4)
        self.stored = {id: (key, self.version, *edits) for id, (key, _, *edits) in self.stored.items()}

    @precondition(lambda self: any(version for _, version, *_ in self.stored.values()))
    @rule()
    def drop(self):
        rs.open(self.path).drop_columns(["code", "flipped"])
        self.stored = {id: (key, None, *edits) for id, (key, _, *edits) in self.stored.items()}
        self.version += 1

    @precondition(lambda self: len(self.stored) > 1)
    @rule(data=st.data())
    def delete(self, data):
        ids = data.draw(st.sets(st.sampled_from(list(self.stored)), min_size=1, max_size=len(self.stored) - 1))
        rs.open(self.path).delete(ids)
        self.stored = {id: state for id, state in self.stored.items() if id not in ids}

    @rule(data=st.data(), kind=st.sampled_from(["bonus", "label"]))
    def edit(self, data, kind):
        id = data.draw(st.sampled_from(list(self.stored)))
        self.edits += 1
        if kind == "bonus":
            give_bonus(self.path, id, self.edits)
        else:
            rs.open(self.path).set_values("label", {id: self.edits})
        key, version, *edits = self.stored[id]
        self.stored[id] = (key, version, *sorted((dict(edits) | {kind: self.edits}).items()))

    @rule()
    def rename_and_back(self):
        renamed = rs.open(self.path).rename_columns({"note": "remark"})
        assert check_episode(renamed[0]) == (*self.stored[renamed[0].id], "remark")
        renamed.rename_columns({"remark": "note"})
        self.edits += 1

    @rule()
    def take_snapshot(self):
        self.snapshots.append((rs.open(self.path), dict(self.stored), self.version, self.collections, self.edits))

    def read_snapshot(self, store, then, version, collections, edits):
        """It may fail only for what has since been edited or left the store, and only once that is collected."""
        assert [episode.id for episode in store] == list(then)
        for episode in store:
            try:
                assert check_episode(episode) == then[episode.id]
            except rs.StaleStoreError:
                assert collections != self.collections
                is_replaced = version != self.version and then[episode.id][1]
                assert episode.id not in self.stored or is_replaced or edits != self.edits

    @precondition(lambda self: self.snapshots)
    @rule()
    def unpickle_snapshot(self):
        store, then, version, _, edits = self.snapshots[0]
        try:
            restored = pickle.loads(pickle.dumps(store))
        except rs.StaleStoreError:
            assert not then.keys() <= self.stored.keys() or (version, edits) != (self.version, self.edits)
        else:
            for episode in restored:  # a column or value that is new to the store may show
                key, _, *edited = check_episode(episode)
                assert (key, dict(edited).get("bonus")) == (
                    then[episode.id][0],
                    dict(then[episode.id][2:]).get("bonus"),
                )
            assert restored.episodes["id"].to_pylist() == list(then)

    @invariant()
    def a_refreshed_store_has_the_models_episodes(self):
        if self.writers:
            self.follower = self.follower.refresh()
            table = self.follower.episodes.to_pydict()
            assert dict(zip(table["id"], table["key"], strict=True)) == {i: k for i, (k, *_) in self.stored.items()}
            for episode in (self.follower[0], self.follower[-1]):
                assert check_episode(episode) == self.stored[episode.id]

    def teardown(self):
        try:
            if self.writers:
                self.take_snapshot()
                for snapshot in self.snapshots:
                    self.read_snapshot(*snapshot)
                self.follower.verify()
        finally:
            for writer in self.writers:
                writer.close()
            shutil.rmtree(self.path.parent)


def test_the_store_follows_the_model(monkeypatch):
    monkeypatch.setattr(compaction, "FAN_IN", 3)
    monkeypatch.setattr(manifest, "PAGE_SEGMENTS", 2)
    monkeypatch.setattr(compaction, "_SEGMENTS_PER_CAPACITY", 1)
    monkeypatch.setattr(garbage, "GRACE_SECONDS", 1e9)
    options = {"deadline": None, "derandomize": True, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Machine, settings=settings(max_examples=20 * SCALE, stateful_step_count=25, **options))
