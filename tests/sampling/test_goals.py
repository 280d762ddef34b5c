"""Goals against the source arrays, and against the distribution of OGBench's GCDataset.sample_goals."""

from itertools import islice

import numpy as np
import pytest
from core_data import make_episodes, same_bits, write

import rolloutstore as rs
from rolloutstore.loading import prefetch

LENGTHS = [9, 1, 14, 3, 6]


@pytest.fixture(scope="module", params=[False, True], ids=["no final row", "final row"])
def data(request, tmp_path_factory):
    episodes = make_episodes(LENGTHS, final=request.param)
    return write(tmp_path_factory.mktemp("goals") / "s", episodes), episodes, int(request.param)


def place_of(rows):
    """The episode and step, which `obs` spells out."""
    return np.divmod(rows[..., 0].astype(int) - 1000, 1000)


def draw(windows, count, **options):
    return next(iter(rs.Loader(windows, count, sampler=rs.Uniform(), output="numpy", **options)))


@pytest.mark.parametrize("shape", [{"length": 1}, {"length": 2, "burn_in": 1}, {"length": 3, "pad": (2, 2)}], ids=str)
def test_values_offsets_and_reached_agree_with_the_source(data, kernel, shape):
    store, episodes, _ = data
    fields = {
        "g": rs.Goal("obs", discount=0.7, key="k"),
        "stack": rs.Goal("obs", discount=0.7, key="k", stack=3, scale=2),
    }
    batch = draw(rs.Windows(store[[4, 0, 2]], fields=fields | {"other": rs.Goal("obs", discount=0.7)}, **shape), 2000)
    assert batch["g"].shape == (2000, 2) and (batch["other/offset"] != batch["g/offset"]).any()
    for row, (e, t) in enumerate(zip(*place_of(batch["g"]), strict=True)):
        own, now = batch["_episode"][row], batch["_start"][row] + batch["_learn"][row].argmax()
        offset, obs = batch["g/offset"][row], episodes[e]["columns"]["obs"]
        assert (e in (4, 0, 2) and t < LENGTHS[e]) if offset == -1 else (e, t) == (own, now + offset)
        assert batch["g/reached"][row] == ((e, t) == (own, now))
        assert same_bits(batch["stack"][row], 2 * obs[np.maximum([t - 2, t - 1, t], 0)])


def ogbench_chances(now, last, steps, current, future, random, discount):
    """Of each flat row as the goal of row `now`, whose trajectory ends at row `last`. `steps` are the valid rows."""
    chances = random * steps / steps.sum()
    chances[now] += current
    if discount is None:  # OGBench rounds a real number, which halves the two ends; here all are alike
        chances[min(now + 1, last) : last + 1] += future / max(last - now, 1)
    else:
        offsets = np.arange(1, 500)
        np.add.at(chances, np.minimum(now + offsets, last), future * (1 - discount) * discount ** (offsets - 1))
    return chances


@pytest.mark.parametrize("rules", [(0.2, 0.5, 0.3, 0.8), (0, 1, 0, None), (0.1, 0.9, 0, 0), (0, 0, 1, 0.9)], ids=str)
def test_the_distribution_is_ogbenchs(data, rules):
    store, _, final = data
    goal = rs.Goal("obs", **dict(zip(("current", "future", "random", "discount"), rules, strict=True)))
    batch, bounds = draw(rs.Windows(store, fields={"g": goal}), 200_000), np.cumsum([0, *(np.array(LENGTHS) + final)])
    episodes, t = place_of(batch["g"])
    counts = np.zeros((bounds[-1], bounds[-1]))
    np.add.at(counts, (bounds[batch["_episode"]] + batch["_start"], bounds[episodes] + t), 1)
    steps = np.concatenate([np.arange(length + final) < length for length in LENGTHS])
    for now in np.flatnonzero(steps):
        want = counts[now].sum() * ogbench_chances(now, bounds[bounds > now][0] - 1, steps, *rules)
        assert (abs(counts[now] - want) <= 5 * np.sqrt(want) + (want > 0)).all(), now


def test_goals_follow_the_seed_however_batches_are_grouped_or_split(data, monkeypatch):
    monkeypatch.setattr(prefetch, "_PART_BYTES", 100)
    monkeypatch.setattr(prefetch, "_THREAD_BYTES", 0)
    windows = rs.Windows(data[0], fields={"g": rs.Goal()})

    def goals(skip=0, **options):
        loader = rs.Loader(windows, 4, sampler=rs.Sequential(), **options)
        loader.seek(skip)
        return [batch["g"].tolist() for _ in range(2) for batch in islice(loader, 99)]

    want = goals(threads=0, prefetch=0)
    assert goals(threads=6, prefetch=1) == want != goals(seed=1) and goals(3) == want[3:] and want[:9] == want[9:]
    assert windows[:]["g"].tolist() != windows[:]["g"].tolist()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: rs.Goal(current=0.5, future=0.2), "sum to 1"),
        (lambda s: rs.Goal(current=-1, future=2), "current"),
        (lambda s: rs.Goal(discount=1), "discount=None"),
        (lambda s: rs.Windows(s, 2, join=True, fields={"g": rs.Goal()}), "join=False"),
        (lambda s: rs.Windows(s, fields={"a": rs.Goal(key="k"), "b": rs.Goal(future=1, key="k")}), "other shares"),
    ],
)
def test_impossible_goals_say_why(data, make, words):
    with pytest.raises(rs.ArgumentError, match=words):
        make(data[0])


def test_goals_that_share_a_draw_must_agree_in_final_rows(tmp_path):
    store = write(tmp_path / "s", make_episodes([4], final=True))
    with pytest.raises(rs.ArgumentError, match="final row"):
        rs.Windows(store, fields={name: rs.Goal(name, key="k") for name in ("obs", "action")})
