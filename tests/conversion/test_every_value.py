"""Nothing in an episode is left out, whatever kind of value it is."""

import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import json
import os
import pathlib
import pickle
import uuid
import zoneinfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversion.sources import convert, make_episodes, refusal, save_pickle

pd = pytest.importorskip("pandas")
EPISODE = make_episodes((4,))[0]
NEW_YEAR = 1_767_225_600 * 10**9
STEPS = range(4)
SECONDS = [NEW_YEAR + t * 10**9 for t in STEPS]


class Phase(enum.Enum):
    reach = "reach"


class PhaseByName(enum.Enum):
    reach = 1

    def __reduce_ex__(self, protocol):  # as Python 3.11.2 has it
        return getattr, (type(self), self.name)


@dataclasses.dataclass
class Contact:
    force: float
    body: str


def in_zone(zone):
    return [dt.datetime(2026, 1, 1, 1, 0, t, tzinfo=zone) for t in STEPS]


VALUES = {
    "dates": ([dt.datetime(2026, 1, 1, 0, 0, t) for t in STEPS], SECONDS),
    "dates with an offset": (in_zone(dt.timezone(dt.timedelta(hours=1))), SECONDS),
    "dates in a zone": (in_zone(zoneinfo.ZoneInfo("Europe/Berlin")), SECONDS),
    "days": ([dt.date(2026, 1, 1)] * 4, [NEW_YEAR] * 4),
    "NumPy's dates": (np.datetime64("2026-01-01T00:00:00") + np.arange(4), SECONDS),
    "durations": ([dt.timedelta(milliseconds=t) for t in STEPS], [t * 10**6 for t in STEPS]),
    "times of day": ([dt.time(8, t) for t in STEPS], [f"08:0{t}:00" for t in STEPS]),
    "complex numbers": ([t + 2j for t in STEPS], [[t, 2] for t in STEPS]),
    "decimals": ([decimal.Decimal(t) / 4 for t in STEPS], [t / 4 for t in STEPS]),
    "fractions": ([fractions.Fraction(t, 4) for t in STEPS], [t / 4 for t in STEPS]),
    "huge numbers": ([2**100 + t for t in STEPS], [str(2**100 + t) for t in STEPS]),
    "ids": ([uuid.UUID(int=t) for t in STEPS], [str(uuid.UUID(int=t)) for t in STEPS]),
    "paths": ([pathlib.PurePosixPath("/a", str(t)) for t in STEPS], [f"/a/{t}" for t in STEPS]),
    "an enum": ([Phase.reach] * 4, ["reach"] * 4),
    "sets": ([set(range(t)) for t in STEPS], [list(range(t)) for t in STEPS]),
    "bytes": ([b"\xff" * (t + 1) for t in STEPS], [[255] * (t + 1) for t in STEPS]),
    "bytearrays": ([bytearray([255, t]) for t in STEPS], [[255, t] for t in STEPS]),
    "a mask": (np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0]), [1, np.nan, 3, 4]),
    "gaps": ([1, None, 3, None], [1, np.nan, 3, np.nan]),
    "several kinds": (
        [{"a": 1j}, 2, None, [dt.date(2026, 1, 1)]],
        ['{"a": [0.0, 1.0]}', "2", "null", '["2026-01-01T00:00:00.000000"]'],
    ),
    "objects": (
        [[Contact(0.5, "cup")] * t for t in STEPS],
        [json.dumps([{"force": 0.5, "body": "cup"}] * t) for t in STEPS],
    ),
}


@pytest.mark.parametrize("protocol", [2, 5])
def test_an_enum_that_was_saved_by_its_name_is_that_name(src, protocol):
    save_pickle(src / "a.pkl", {**EPISODE, "x": [PhaseByName.reach] * 4}, protocol)
    assert convert(src)[0]["x"][:].tolist() == ["reach"] * 4


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("way", [2, 5, "read"])
def test_kinds_of_value(src, name, way):
    given, wanted = VALUES[name]
    save_pickle(src / "a.pkl", {**EPISODE, "x": given}, 4 if way == "read" else way)
    options = {"read": lambda path: pickle.loads(path.read_bytes())} if way == "read" else {}
    assert not convert(src, dry_run=True, **options).left_out
    episode = convert(src, **options)[0]
    np.testing.assert_equal([np.asarray(row).tolist() for row in episode["x"]], wanted)


def test_kinds_of_parquet_column(src):
    columns = {name: VALUES[name][0] for name in ("dates in a zone", "days", "durations", "times of day", "decimals")}
    pq.write_table(pa.table({"action": [1, 2, 3, 4], **columns}), src / "a.parquet")
    episode = convert(src)[0]
    assert {name: episode[name][:].tolist() for name in columns} == {name: VALUES[name][1] for name in columns}


def test_infos_that_only_some_steps_and_episodes_have(src):
    infos = [{"lives": 3, "seen": [0]}, {"lives": 3, "hit": {"by": "ghost", "at": np.ones(2)}}, {}, {"seen": [1, 2]}]
    save_pickle(src / "0.pkl", {**EPISODE, "infos": infos})
    save_pickle(src / "1.pkl", {**EPISODE, "infos": [{"seen": [5] * t} for t in STEPS]})
    first, second = convert(src)
    np.testing.assert_equal(first["infos/lives"][:], [3, 3, np.nan, np.nan])
    assert (first["infos/hit/by"][:].tolist(), second["infos/hit/by"][1]) == (["", "ghost", "", ""], "")
    assert first["infos/hit/at"][1].tolist() == [1, 1] and np.isnan(second["infos/hit/at"][:]).all()
    assert [row.tolist() for row in first["infos/seen"]] == [[0], [], [], [1, 2]]


def test_skipping_the_one_file_with_a_bad_key_adds_no_column(src):
    for i in range(3):
        save_pickle(src / f"{i}.pkl", {**EPISODE, **({"x": [1, 2, "oops", 4]} if i == 1 else {})})
    with pytest.warns(match="skipped"):
        store = convert(src, on_error="skip")
    assert (len(store), list(store.schema), store[0].meta) == (2, list(EPISODE), {})


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickled_data_frame(src, protocol):
    frame = pd.DataFrame(
        {
            "episode": [0, 0, 1, 1],
            "obs": list(EPISODE["obs"]),
            "action": np.arange(4),
            "reward": EPISODE["reward"],
            "note": ["a", None, "c", "d"],
            "words": pd.array(["a", None, "c", "d"], "string[python]"),
            "mode": pd.Categorical(["up", "down", None, "up"]),
            "count": pd.array([1, None, 3, 4], "Int64"),
            "when": pd.date_range("2026-01-01 01:00", periods=4, freq="s", tz="Europe/Berlin"),
            "naive": pd.date_range("2026-01-01", periods=4, freq="s"),
            "cells": pd.Series([pd.Timestamp(ns) for ns in SECONDS], dtype=object),
            "seen": [[1], [], [2, 3], np.nan],
            "done": [False, True, False, True],
        }
    ).set_index("episode")
    frame.attrs["robot"] = "ur5"
    frame.to_pickle(src / "trials.pkl", protocol=protocol)
    store = convert(src)
    found = {name: [np.asarray(row).tolist() for episode in store for row in episode[name]] for name in store.schema}
    assert ([len(episode) for episode in store], store.attrs["robot"]) == ([2, 2], "ur5")
    assert found["obs"] == EPISODE["obs"].tolist() and found["reward"] == EPISODE["reward"].tolist()
    assert found["note"] == found["words"] == ["a", "", "c", "d"] and found["mode"] == ["up", "down", "", "up"]
    assert found["when"] == found["naive"] == found["cells"] == SECONDS and found["seen"] == [[1], [], [2, 3], []]
    np.testing.assert_equal(found["count"], [1, np.nan, 3, 4])


def test_frames_and_series_inside_a_pickle(src):
    columns = pd.MultiIndex.from_tuples([("obs", "x"), ("obs", "y"), ("action", "")])
    frames = [pd.DataFrame(np.arange(3.0 * n).reshape(n, 3), columns=columns) for n in (5, 7)]
    store = convert(save_pickle(src / "a.pkl", frames))
    assert store[1]["obs/y"][:].tolist() == frames[1]["obs"]["y"].tolist() and store[0]["action"][4] == 14
    episode = convert(save_pickle(src / "a.pkl", {**EPISODE, "reward": pd.Series(EPISODE["reward"])}))[0]
    assert episode["reward"][:].tolist() == EPISODE["reward"].tolist()


def test_a_frame_runs_no_code_and_names_what_it_cannot_hold(src, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    spans = pd.interval_range(0, 4)
    pd.DataFrame({"action": STEPS, "trap": [Trap()] * 4, "span": spans}).to_pickle(src / "a.pkl")
    refusal(src, "'span' cannot be stored", "to_parquet")
    assert len(convert(src, drop="span")) == 1 and not (tmp_path / "ran").exists()
