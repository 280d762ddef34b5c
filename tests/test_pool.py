"""The Pool, against lists of records that carry serial numbers."""

import io
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import rolloutstore as rs


class Serial:
    """Fresh records numbered from 0. A record's image holds its number."""

    def __init__(self):
        self.next = 0

    def __call__(self, n):
        ids, self.next = np.arange(self.next, self.next + n), self.next + n
        image = np.broadcast_to(ids[:, None, None], (n, 2, 3)).astype(np.float32)
        return {"id": ids, "image": image, "stopped": np.zeros(n, bool)}


def running(records):
    return ~records["stopped"]


def stopped(records):
    return records["stopped"]


def held(pool):
    records = pool.sample(len(pool))
    assert (records["image"] == records["id"][:, None, None]).all()
    return dict(zip(records["id"].tolist(), records["stopped"].tolist(), strict=True))


def with_stopped(capacity, count, seed=0):
    pool = rs.Pool(capacity, Serial(), seed)
    records = pool.take(capacity)
    pool.put(records | {"stopped": records["id"] < count})
    return pool


@pytest.mark.parametrize("drop_others", [False, True])
def test_every_record_is_accounted_for(drop_others):
    supply, random = Serial(), np.random.default_rng(0)
    pool = rs.Pool(16, supply)
    for _ in range(200):
        before, first_fresh, n = held(pool), supply.next, int(random.integers(1, 17))
        taken = pool.take(n, running, drop_others=drop_others)
        ids, after = set(taken["id"].tolist()), held(pool) if len(pool) else {}
        assert len(ids) == n and not taken["stopped"].any() and (taken["image"][:, 0, 0] == taken["id"]).all()
        assert len(ids & before.keys()) == min(n, list(before.values()).count(False))
        assert all(i in before or i >= first_fresh for i in ids)
        assert after.items() <= before.items() and not ids & after.keys()
        assert all(drop_others and before[i] for i in before.keys() - ids - after.keys())
        taken["stopped"] = torch.from_numpy(random.random(n) < 0.3)
        keep = taken["id"] % 5 > 0
        pool.put(taken, lambda records: records["id"] % 5 > 0)
        now = held(pool)
        assert len(now) == 16
        assert {i: now[i] for i in ids & now.keys()} == dict(
            zip(taken["id"][keep].tolist(), taken["stopped"][keep].tolist(), strict=True)
        )
        assert len(after.keys() - now.keys()) == max(0, len(after) + int(keep.sum()) - 16)


def test_only_the_others_that_are_met_are_dropped():
    # Each of 10 stopped records precedes the 5th of 10 running ones with probability 5/11.
    pools = [with_stopped(20, 10, seed) for seed in range(300)]
    for pool in pools:
        pool.take(5, running, drop_others=True)
    assert np.mean([10 - pool.count(stopped) for pool in pools]) == pytest.approx(50 / 11, abs=0.4)


def test_samples_are_uniform_and_repeat_only_when_they_must():
    pool = with_stopped(12, 5)
    draws = [pool.sample(2, stopped)["id"].tolist() for _ in range(1000)]
    counts = Counter(itertools.chain(*draws))
    assert all(a != b for a, b in draws) and sorted(counts) == [0, 1, 2, 3, 4]
    assert all(340 < count < 460 for count in counts.values())
    assert sorted(Counter(pool.sample(17, stopped)["id"].tolist()).values()) == [3, 3, 3, 4, 4]
    assert (len(pool), pool.count(), pool.count(stopped), pool.capacity) == (12, 12, 5, 12)


def test_fresh_records_give_way_first_and_then_the_oldest():
    pool = rs.Pool(4, Serial())
    outside = Serial()
    outside.next = 100
    for _ in range(2):
        pool.put(outside(2))
    assert sorted(held(pool)) == [100, 101, 102, 103]
    pool.put(outside(2))
    assert sorted(held(pool)) == [102, 103, 104, 105]


def test_nothing_is_shared_with_the_caller():
    source = torch.zeros(4, 2)
    pool = rs.Pool(4, lambda n: {"x": source[:n]})
    for records in (pool.sample(4), pool.refill(2), pool.state_dict()["records"]):
        records["x"] += 1
    successor = pool.take(2)["x"] * torch.ones(2, requires_grad=True)
    pool.put({"x": successor})
    assert not source.any()
    successor.data += 1
    source += 1
    assert not pool.sample(4)["x"].any() and not pool.sample(4)["x"].requires_grad


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint64", "int32", "float16", ">f8"])
def test_arrays_are_drawn_in_shuffled_passes(tmp_path, dtype):
    values = np.arange(10).astype(dtype)
    np.save(tmp_path / "values.npy", values)
    arrays = {"id": list(range(10)), "value": np.load(tmp_path / "values.npy", mmap_mode="r")}
    pool = rs.Pool(10, arrays, initial={"state": np.ones(3, np.float32)})
    pool.put(pool.take(4))
    passes = [pool.take(10), pool.take(10), pool.refill(30)]
    for records in passes:
        assert set(Counter(records["id"].tolist()).values()) == {len(records["id"]) // 10}
        assert records["value"].numpy().dtype.name == values.dtype.name
        assert np.array_equal(records["value"].numpy(), values[records["id"].numpy()])
        assert torch.equal(records["state"], torch.ones(len(records["id"]), 3))
    assert passes[2]["id"][:10].tolist() != passes[2]["id"][10:20].tolist()


def test_a_store_or_windows_supply_their_steps(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (9, 4, 5, 3), np.uint8)
    with rs.Writer(tmp_path / "s") as writer:
        for rows in (np.arange(4), np.arange(4, 9)):
            writer.add({"obs": images[rows], "id": rows}, meta={"goal": rows[:1]})
    store = rs.open(tmp_path / "s")
    records = rs.Pool(9, store).take(9)
    assert records.keys() == {"obs", "id"} and sorted(records["id"].tolist()) == list(range(9))
    assert np.array_equal(records["obs"], images[records["id"]])
    fields = {"image": rs.Field("obs", scale=0.5, channels_first=True), "id": "id", "goal": "goal"}
    records = rs.Pool(9, rs.Windows(store, fields=fields)).take(9)
    assert np.array_equal(records["image"], images[records["id"]].transpose(0, 3, 1, 2) / 2)
    assert records["goal"].tolist() == [[4 * (i >= 4)] for i in records["id"].tolist()]
    pairs = rs.Pool(7, rs.Windows(store, 2)).take(7)["id"].tolist()
    assert sorted(pairs) == [[i, i + 1] for i in (0, 1, 2, 4, 5, 6, 7)]


def test_a_saved_pool_goes_on_exactly():
    def build(seed):
        return rs.Pool(8, {"id": np.arange(50)}, seed, initial={"steps": 0})

    def run(pool):
        seen = []
        for _ in range(20):
            records = pool.take(5, lambda r: r["steps"] < 2)
            pool.put(records | {"steps": records["steps"] + 1})
            seen += records["id"].tolist() + pool.sample(2)["id"].tolist()
        return seen

    pool, other, file = build(0), build(1), io.BytesIO()
    assert run(pool) == run(build(0)) != run(other)
    pool.take(3)
    torch.save(pool.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert len(other) == 5
    assert run(pickle.loads(pickle.dumps(pool))) == run(other) == run(pool)


def changed(**columns):
    return Serial()(2) | columns


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: pool.sample(1, lambda r: r["id"] < 0), "No record matches: the pool holds 6"),
        (lambda pool: pool.take(3, stopped, drop_others=True), "Too few records match: the pool is 1 short"),
        (lambda pool: pool.take(7), "capacity 6"),
        (lambda pool: pool.take(0), "n must be an integer"),
        (lambda pool: pool.take(1, lambda r: r["id"]), "6 booleans"),
        (lambda pool: pool.take(1, lambda r: r["id"][0] > 0), "6 booleans"),
        (lambda pool: pool.take(1, "stopped"), "where must be a function"),
        (lambda pool: pool.put(Serial()(7)), "capacity 6"),
        (lambda pool: pool.put([1]), "must be a dict"),
        (lambda pool: pool.put({"id": [1]}), "columns and shapes"),
        (lambda pool: pool.put(changed(image=np.zeros((2, 3, 2)))), "columns and shapes"),
        (lambda pool: pool.put(changed(id=[1])), "one row for each record"),
        (lambda pool: pool.put(changed(id=[0.5, 1])), "does not fit int64"),
        (lambda pool: pool.put(changed(id=["a", "b"])), "arrays or tensors of numbers"),
        (lambda pool: pool.load_state_dict({}), "not the state of a Pool"),
        (lambda pool: pool.load_state_dict(rs.Pool(5, Serial()).state_dict()), "'capacity': 5"),
        (lambda pool: pool.load_state_dict(rs.Pool(6, lambda n: {"x": [0] * n}).state_dict()), "columns and shapes"),
        (lambda pool: rs.Pool(4, np.zeros(4)), "a dict of arrays"),
        (lambda pool: rs.Pool(4, {"x": []}), "no rows"),
        (lambda pool: rs.Pool(4, {"x": [1], "y": [1, 2]}), "one row for each record"),
        (lambda pool: rs.Pool(4, lambda n: {"x": [1]}), "Return exactly 4"),
        (lambda pool: rs.Pool(4, {"x": [1]}, initial={"x": 0}), "Both refill and initial"),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(call, message):
    pool = with_stopped(6, 2)
    with pytest.raises(rs.RolloutStoreError, match=message):
        call(pool)
    assert held(pool) == {i: i < 2 for i in range(6)}


def test_random_fields_follow_the_seed_and_resume(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"mu": np.arange(40.0).reshape(20, 2), "logvar": np.zeros((20, 2))})
    windows = rs.Windows(rs.open(tmp_path / "s"), fields={"z": rs.Latent(), "goal": rs.Goal("mu")})
    first, same, resumed = rs.Pool(8, windows), rs.Pool(8, windows), rs.Pool(8, windows, seed=1)
    resumed.load_state_dict(first.state_dict())
    wanted = first.refill(30)
    for pool in (same, resumed):
        fresh = pool.refill(30)
        assert all(torch.equal(fresh[name], wanted[name]) for name in wanted)
    assert len(torch.cat([wanted["z"], first.refill(30)["z"]]).unique()) == 120
