"""Splits, filters and saved copies choose the episodes that the user meant, or raise."""

import copy
import json
import pickle
import re

import numpy as np
import pyarrow.compute as pc
import pytest

import rolloutstore as rs


def write(path, count, **options):
    with rs.Writer(path, **options) as writer:
        for number in range(count):
            writer.add({"x": [number], "y": [0]}, meta={"task": number % 50, "goal": np.zeros(2)})
    return rs.open(path)


def ids(store):
    return store.episodes["id"].to_pylist()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write(tmp_path_factory.mktemp("views") / "s", 1000)


@pytest.fixture
def small(tmp_path):
    return write(tmp_path / "s", 6, attrs={"names": {"x": ["a"]}})


@pytest.mark.parametrize("by", [None, "task"])
def test_a_second_split_is_independent_however_the_first_was_passed_on(large, tmp_path, by):
    rest = large.split(0.4, by=by)[0]
    held = ids(rest.split(0.4, by=by)[1])
    assert 0.25 < len(held) / len(rest) < 0.55
    ways = (rest[:], pickle.loads(pickle.dumps(rest)), rest.save(tmp_path / "a"), rs.merge([rest], tmp_path / "b"))
    assert [ids(way.split(0.4, by=by)[1]) for way in ways] == [held] * 4


def test_a_second_split_with_its_own_seed_draws_as_a_first_one(large):
    rest = large.split(0.2)[0]
    assert set(ids(rest.split(0.3, seed=1)[1])) == set(ids(large.split(0.3, seed=1)[1])) & set(ids(rest))


def test_an_integer_holds_out_that_many(large):
    assert [len(large.split(count)[1]) for count in (0, 1, np.int64(7), 999)] == [0, 1, 7, 999]
    assert len(set(large.split(3, by="task")[1].episodes["task"].to_pylist())) == 3


@pytest.mark.parametrize(("share", "exact"), [(0.001, False), (0.999, False), (0.01, True), (6, False), (7, False)])
def test_an_empty_side_raises(small, share, exact):
    with pytest.raises(rs.ArgumentError, match="exact=True"):
        small.split(share, exact=exact)


@pytest.mark.parametrize("share", [0.5, 3])
def test_no_episode_crosses_an_exact_split_on_refresh(small, share):
    before = small.split(share, exact=True)
    write(small.path, 60)
    after = [side.refresh() for side in before]
    assert [[id for id in ids(side) if id < 6] for side in after] == list(map(ids, before))
    assert sorted(ids(after[0]) + ids(after[1])) == list(range(66))


def test_a_copy_keeps_ids_when_it_can(small, tmp_path):
    assert ids(small[[1, 4]].save(tmp_path / "a")) == [1, 4]
    assert ids(small[[1, 4]].save(tmp_path / "b", keep_ids=False)) == [0, 1]
    assert [episode["x"][0] for episode in small[[4, 1]].save(tmp_path / "c")] == [4, 1]


def test_a_filter_asks_about_episodes_that_lack_its_value(small):
    store, good = small.set_values("bad", {2: True, 3: False}), ~pc.field("bad")
    with pytest.raises(rs.ArgumentError, match=r"4 of 6 episodes.*missing='keep'"):
        store.filter(good)
    views = store.filter(good, missing="keep"), store.filter(good, missing="drop"), store[2:4].filter(good)
    assert list(map(ids, views)) == [[0, 1, 3, 4, 5], [3], [3]]
    decided = store.set_values("bad", dict.fromkeys([0, 1, 4, 5], True)).filter(good)
    write(store.path, 1)
    assert (ids(views[0].refresh()), ids(decided.refresh())) == ([3, 6], [3])


@pytest.mark.parametrize(
    "edit",
    [
        lambda view: view.drop_columns("y"),
        lambda view: view.rename_columns({"y": "z"}),
        lambda view: view.add_columns(lambda y: {"y": y + 1}, inputs=["y"], replace=True, progress=False),
    ],
)
def test_a_view_does_not_change_the_episodes_outside_it(small, edit):
    all_at_the_time = small[:]
    write(small.path, 1)
    for view in (small[:2], small.split(2)[0], all_at_the_time):
        with pytest.raises(rs.ArgumentError, match="whole store"):
            edit(view)
    assert [episode["y"][0] for episode in small.refresh()] == [0] * 7


def test_meta_and_attrs_refuse_assignment_and_copy_plainly(small):
    meta, attrs = small[1].meta, small.attrs
    for change in (lambda: meta.update(task=2), lambda: meta.pop("task"), lambda: meta.__setitem__("task", 2)):
        with pytest.raises(TypeError, match=r"set_values\(name, \{1: value\}\)"):
            change()
    for change in (attrs.clear, lambda: attrs["names"].setdefault("y"), lambda: attrs["names"]["x"].append("b")):
        with pytest.raises(TypeError, match="set_attrs"):
            change()
    with pytest.raises(ValueError, match="read-only"):
        meta["goal"][0] = 1
    assert attrs == json.loads(json.dumps(attrs)) == {"names": {"x": ["a"]}}
    for plain in (copy.deepcopy(attrs), pickle.loads(pickle.dumps(attrs))):
        plain["names"]["x"].append("b")
        assert small.set_attrs(plain).attrs == {"names": {"x": ["a", "b"]}}


@pytest.mark.parametrize("share", [0.01, 0.3, 0.99, 7])
def test_the_advice_of_a_refused_split_works(tmp_path, share):
    with rs.Writer(tmp_path / "s") as writer:
        for _ in range(3):
            writer.add({"x": [0]})
    store, followed = rs.open(tmp_path / "s"), 0
    for seed in range(20):
        try:
            store.split(share, seed=seed)
        except rs.ArgumentError as error:
            count = re.search(r"Use split\((\d+)\)", str(error))
            assert all(store.split(int(count[1]), seed=seed) if count else store.split(share, seed=seed, exact=True))
            followed += 1
    assert followed
