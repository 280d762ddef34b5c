"""Relative actions against NumPy and SciPy, and statistics of what is served against the served arrays."""

import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import rolloutstore as rs

LENGTHS = (9, 2, 14)
FORMS = {
    "quat_xyzw": (lambda r: r.as_quat(), Rotation.from_quat),
    "quat_wxyz": (lambda r: np.roll(r.as_quat(), 1, -1), lambda q: Rotation.from_quat(np.roll(q, -1, -1))),
    "rotvec": (lambda r: r.as_rotvec(), Rotation.from_rotvec),
    "euler_xyz": (lambda r: r.as_euler("xyz"), lambda e: Rotation.from_euler("xyz", e)),
    "6d": (lambda r: r.as_matrix()[:, :2].reshape(-1, 6), lambda x: from_axes(x, 1)),
    "6d_columns": (lambda r: r.inv().as_matrix()[:, :2].reshape(-1, 6), lambda x: from_axes(x, 2)),
}


def from_axes(numbers, axis):
    first, second = numbers[:, :3], numbers[:, 3:]
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis))


def write(path, episodes, **options):
    with rs.Writer(path, **options) as writer:
        for episode in episodes:
            writer.add(episode)
    return rs.open(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    random = np.random.default_rng(0)
    episodes = [{"action": random.random((t, 3), "f4"), "state": random.random((t + 1, 4), "f4")} for t in LENGTHS]
    return write(tmp_path_factory.mktemp("relative") / "s", episodes), episodes


def chunks(store, **options):
    return rs.Windows(store, 4, pad=(1, 3), fields={"a": rs.Relative("action", to="state", elements=[0, 1], **options)})


@pytest.mark.parametrize("fill", ["edge", -7])
@pytest.mark.parametrize("grid", [{}, {"offset": 2, "rows": 3, "every": 2}, {"offset": -1}])
def test_rows_are_relative_to_the_state_at_their_first(data, grid, fill):
    batch = chunks(data[0], fill=fill, **grid)[:]
    for id, start, served in zip(batch["_episode"], batch["_start"], batch["a"], strict=True):
        action, state = data[1][id].values()
        steps = start + grid.get("offset", 0) + np.arange(len(served)) * grid.get("every", 1)
        wanted = action[steps.clip(0, len(action) - 1)] - np.append(state[steps[0].clip(0, len(action)), :2], 0).astype(
            "f4"
        )
        if fill != "edge":
            wanted[(steps < 0) | (steps >= len(action))] = fill
        np.testing.assert_array_equal(served, wanted, strict=True)


def test_an_action_first_action_is_relative_to_the_state_that_it_was_chosen_on(tmp_path):
    store = write(tmp_path / "s", [{"action": np.arange(5.0), "state": np.arange(5.0)}], alignment="action_first")
    assert rs.Windows(store, 2, fields={"a": rs.Relative("action", to="state", offset=1)})[1]["a"].tolist() == [1, 2]


@pytest.mark.parametrize("kind", FORMS)
def test_poses_equal_scipys_and_come_back(tmp_path, kind):
    (to_numbers, to_rotation), random = FORMS[kind], np.random.default_rng(0)
    awkward = Rotation.from_euler(
        "xyz", [[0, 0, 0], [np.pi, 0, 0], [0.3, np.pi / 2 - 1e-5, 1], [1e-9, 0, 0], [0, 0, np.pi]]
    )
    turns = [
        Rotation.concatenate([first, Rotation.from_quat(random.normal(size=(60, 4)))])
        for first in (awkward, Rotation.identity(5))
    ]
    action, state = (np.column_stack([random.normal(size=(65, 4)), to_numbers(turn)]) for turn in turns)
    pose = rs.Pose(position=(1, 2, 3), rotation=range(4, action.shape[1]), kind=kind)
    field = rs.Relative("action", to="state", elements=[], poses=[pose])
    served = rs.Windows(write(tmp_path / "s", [{"action": action, "state": state}]), 3, fields={"a": field})[:]["a"]
    restored = field.inverse(served, state[:63])
    for start, (rows, back) in enumerate(zip(served, restored, strict=True)):
        own, frame = slice(start, start + 3), turns[1][start].inv()
        np.testing.assert_allclose(rows[:, 1:4], frame.apply(action[own, 1:4] - state[start, 1:4]), atol=1e-9)
        assert (to_rotation(rows[:, 4:]).inv() * frame * turns[0][own]).magnitude().max() < 1e-7
        assert (to_rotation(back[:, 4:]).inv() * turns[0][own]).magnitude().max() < 1e-7
        np.testing.assert_allclose([rows[:, 0], *back.T[:4]], [action[own, 0], *action[own].T[:4]], atol=1e-9)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("to_input", [np.asarray, torch.tensor])
def test_inverse_undoes_everything_without_a_store(data, per_row, to_input):
    store, episodes = data
    normalize = chunks(store).stats("a", per_row=per_row).to_range(-1, 1)
    field = pickle.loads(
        pickle.dumps(rs.Relative("action", to="state", elements=[0, 1], normalize=normalize, pad_to=8))
    )
    served = to_input(rs.Windows(store[:1], 4, fields={"a": field})[:]["a"])
    restored = field.inverse(served, to_input(episodes[0]["state"][:6]))
    assert type(restored) is type(served) and restored.dtype == served.dtype and abs(served).max() < 1.0001
    np.testing.assert_allclose(restored, [episodes[0]["action"][t : t + 4] for t in range(6)], atol=1e-6)


@pytest.mark.parametrize(
    "field",
    [
        rs.Relative("action", to="state", elements=[0], fill="edge"),
        rs.Field("action", offset=1, rows=2, fill=9, pad_to=5),
        rs.Next("state", 2),
        rs.NStep("action", 2, 0.5, terminated=False),
    ],
    ids=repr,
)
def test_statistics_are_of_the_served_rows_without_padding(data, field):
    windows = rs.Windows(data[0], 4, pad=(1, 3), fields={"x": field})
    batch = windows[:]
    rows = batch["x"][..., : batch["_width/x"][0] if "_width/x" in batch else None].astype(float)
    rows[~batch.get("_mask/x", batch["_mask"])] = np.nan
    for per_row, axis in ((False, (0, 1)), (True, 0)):
        stats = windows.stats("x", quantiles=(0.1, 0.9), per_row=per_row)
        found = [stats.mean, stats.std, stats.min, stats.quantiles[0.9]]
        wanted = [np.nanmean(rows, axis), np.nanstd(rows, axis), np.nanmin(rows, axis), np.nanquantile(rows, 0.9, axis)]
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
        assert not stats.nans.any()


def test_a_field_takes_a_normaliser_for_each_row(data):
    stats = rs.Windows(data[0][::2], 4).stats("action", per_row=True)
    served = rs.Windows(data[0][::2], 4, fields=[rs.Field("action", normalize=stats)])[:]["action"]
    np.testing.assert_allclose([served.mean(0), served.std(0) - 1], 0, atol=1e-5)


def test_statistics_of_values_goals_and_rows_of_changing_length(tmp_path):
    points = [np.arange(count, dtype="f4") for count in (3, 0, 5)]
    store = write(tmp_path / "s", [{"points": points, "x": np.ones(3)}])
    fields = {"all": "points", "few": rs.Field("points", items=8), "n": "length", "g": rs.Goal("x")}
    windows = rs.Windows(store, 2, pad=True, fields=fields)
    assert [(windows.stats(name).count, windows.stats(name).max) for name in fields] == [
        (13, 4),
        (13, 4),
        (3, 3),
        (3, 1),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, r"elements=range\(3\)"), ({"elements": [3]}, "no element 3"), ({"elements": 3}, "must list")],
)
def test_elements_that_do_not_fit_are_refused(data, options, message):
    with pytest.raises(rs.ArgumentError, match=message):
        rs.Windows(data[0], fields={"a": rs.Relative("action", to="state", **options)})


def test_once_is_every_window_of_every_source(data):
    parts = {"a": rs.Windows(data[0][:2], 2), "b": rs.Windows(data[0][2:], 2, fields=["action"])}
    once = rs.Mix(parts, weights={"a": 1, "b": 0}).once()
    wanted = np.concatenate([part[:]["action"] for part in parts.values()])
    assert len(once) == len(wanted) and once[-1]["_source"] == 1 and not once[-1]["_present/state"]
    stock = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(once)), 5, collate_fn=once.collate)
    for batches in (stock, rs.Loader(once, 5, sampler=rs.Sequential()), rs.Loader(once, 5, sampler=range(len(once)))):
        np.testing.assert_array_equal(torch.cat([batch["action"] for batch in batches]), wanted)
    for sampler in (rs.Shuffle(), rs.Shuffle(buffer_bytes=200)):
        loader, resumed = (rs.Loader(once, 5, sampler=sampler) for _ in range(2))
        first = next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        served = torch.cat([batch["action"] for batch in (first, *resumed)])
        assert sorted(served[:, 0, 0].tolist()) == sorted(wanted[:, 0, 0].tolist())


def test_the_inverse_of_a_half_precision_output_keeps_the_states_digits():
    absolute = rs.Relative("action", to="state").inverse(torch.full((1, 1), 0.25).bfloat16(), [100.125])
    assert absolute.dtype == torch.float32 and absolute.tolist() == [[100.375]]
