"""Layouts that only look like the usual ones, and marks with less usual names."""

import numpy as np
import pytest
from conversion.sources import (
    LENGTHS,
    assert_holds,
    convert,
    convert_listing,
    joined,
    made,
    make_episodes,
    pictures,
    refusal,
    save_frames,
    save_npzs,
    save_pickle,
    steps_of,
    transitions,
    with_flag,
)

EPISODES = make_episodes()
LAST = np.isin(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS) - 1)
FIRST = np.roll(LAST, 1)
PLACES, SIZES = np.arange(max(LENGTHS)), np.array(LENGTHS)[:, None]


def npz(src, **arrays):
    np.savez(made(src / "a.npz"), **arrays)
    return src / "a.npz"


def padded(**how):
    def pad(rows):
        return np.pad(rows, [(0, max(LENGTHS) - len(rows))] + [(0, 0)] * (rows.ndim - 1), **how)

    return {name: np.stack([pad(episode[name]) for episode in EPISODES]) for name in EPISODES[0]}


def side_by_side(episodes):
    return {name: np.stack([episode[name] for episode in episodes], axis=1) for name in episodes[0]}


@pytest.mark.parametrize(
    "marks",
    [
        {"not_done": 1.0 - LAST[:, None]},
        {"dones_float": 1.0 * LAST},
        {"game_over": LAST},
        {"new": FIRST},
        {"step_type": 1 + LAST - FIRST},
        {"done_idxs": np.cumsum(LENGTHS)},
        {"episode_name": np.repeat(["c", "a", "b"], LENGTHS)},
        {"terminated": np.zeros_like(LAST), "trunc": LAST},
    ],
    ids=lambda marks: list(marks)[-1],
)
def test_rarer_marks_cut_flat_arrays(src, marks):
    path = npz(src, **joined(EPISODES), **marks)
    assert_holds(convert(path), EPISODES)
    assert_holds(convert(path, boundaries=list(marks)[-1]), EPISODES)


@pytest.mark.parametrize(("marks", "key"), [({"masks": 1.0 - LAST}, "masks"), ({"ep": 0 * LAST, "done": LAST}, "done")])
def test_a_possible_mark_is_asked_about_and_cuts_when_named(src, marks, key):
    path = npz(src, **joined(EPISODES), **marks)
    refusal(path, f"{key!r} may mark a new episode")
    assert_holds(convert(path, boundaries=key), EPISODES)


@pytest.mark.parametrize(
    "marks", [{"episode_ends": [1, 2, 3]}, {"episode_starts": [0, 1, 2]}, {"episode_lengths": [1, 1, 1]}]
)
def test_offsets_of_one_step_episodes(src, marks):
    truth = make_episodes((1, 1, 1))
    assert_holds(convert(npz(src, **joined(truth), **marks)), truth)


@pytest.mark.parametrize("lengths", [(1, 1, 1, 1), (5, 1, 1)])
def test_next_observations_bear_out_a_run_of_end_flags(src, lengths):
    truth = transitions(lengths)
    assert_holds(convert(npz(src, **joined(truth))), truth)


@pytest.mark.parametrize(
    "arrays",
    [
        padded(constant_values=np.nan),
        padded() | {"num_steps": LENGTHS},
        padded() | {"is_pad": PLACES >= SIZES},
        padded(constant_values=-1) | {"dones": PLACES == SIZES - 1},
        padded(mode="edge") | {"dones": PLACES >= SIZES - 1},
    ],
)
def test_padding_is_left_out(src, arrays):
    assert_holds(convert(npz(src, **arrays)), EPISODES)


def test_rows_of_zeros_are_padding_also_without_lengths(src):
    assert_holds(convert_listing(npz(src, **padded()), "rows of zeros"), EPISODES)


@pytest.mark.parametrize("count", [1, 3])
def test_a_stated_number_of_environments_makes_the_first_axis_time(src, count):
    truth = make_episodes((12,) * count)
    assert_holds(convert(save_pickle(src / "buffer.pkl", side_by_side(truth) | {"n_envs": count})), truth)


def test_environments_side_by_side_with_final_observations_are_ambiguous(src):
    truth = make_episodes((12,) * 3, final=True)
    refusal(npz(src, **side_by_side(truth)), "a.npz", "time_major")
    assert_holds(convert(src, boundaries="time_major"), truth)


@pytest.mark.parametrize(("demos", "steps"), [(2, 1), (24, 3)])
def test_short_demos_of_a_task(src, demos, steps):
    truth = [{"obs": e["obs"], "action": e["action"]} for e in make_episodes((steps,) * demos)]
    task = {"demoX": np.stack([e["obs"] for e in truth]), "demoU": np.stack([e["action"] for e in truth])}
    assert_holds(convert(save_pickle(src / "1.pkl", task)), truth)


@pytest.mark.parametrize("kind", [dict, lambda step: tuple(step.values())])
def test_empty_slots_of_a_replay_memory(src, kind):
    truth = transitions()
    assert_holds(convert(save_pickle(src / "a.pkl", [*map(kind, steps_of(truth)), None, None])), truth)


@pytest.mark.parametrize(
    ("name", "lengths"), [("{0}/{1}", LENGTHS), ("{0}_{1}", LENGTHS), ("ep{1}_{0}", (6, 6)), ("{0}/demo_{1}", (6, 6))]
)
def test_episode_numbers_inside_column_names(src, name, lengths):
    truth = make_episodes(lengths)
    arrays = {name.format(key, 5 * i): rows for i, episode in enumerate(truth) for key, rows in episode.items()}
    assert_holds(convert(npz(src, **arrays)), truth)


def test_numbered_columns_of_equal_length_stay_columns(src):
    arrays = {f"{key}_{i}": rows for i, e in enumerate(make_episodes((6, 6))) for key, rows in e.items()}
    assert_holds(convert(npz(src, **arrays)), [arrays])


def test_a_tuple_of_ragged_columns(src):
    columns = tuple([episode[name] for episode in EPISODES] for name in EPISODES[0])
    assert_holds(convert(save_pickle(src / "a.pkl", columns)), EPISODES)


def test_a_stack_of_one_step_episodes_can_be_told(src):
    truth = make_episodes((1, 1, 1))
    path = npz(src, **{name: rows[:, None] for name, rows in joined(truth).items()})
    assert len(convert(path)) == 1  # the steps of one vector environment look the same
    assert_holds(convert(path, boundaries="stacked"), truth)


@pytest.mark.parametrize("dropped", ["obs", "reward", "done"])
def test_a_dropped_column_still_tells_how_much_of_a_plan_ran(src, dropped):
    truth = with_flag(EPISODES)
    save_npzs(src, [{**e, "action": np.resize(e["action"], (20, 2))} for e in truth])
    assert_holds(convert(src, drop=[dropped]), [{k: v for k, v in e.items() if k != dropped} for e in truth])


def test_a_dropped_flag_still_ends_padded_episodes(src):
    assert_holds(convert(npz(src, **padded(), dones=PLACES >= SIZES - 1), drop=["done"]), EPISODES)


def test_dropped_states_still_show_that_a_task_has_demos(src):
    actions = [{"action": episode["action"]} for episode in make_episodes((5, 5, 5))]
    task = {"demoX": np.ones((3, 5, 4)), "demoU": np.stack([episode["action"] for episode in actions])}
    assert_holds(convert(save_pickle(src / "1.pkl", task), drop=["obs"]), actions)


@pytest.mark.parametrize("dropped", ["ep", "fr"])
def test_dropped_numbers_still_find_the_frames(src, dropped):
    screens = [pictures(np.random.default_rng(seed), 7) for seed in (0, 1)]
    for number, frames in zip((3, 4), screens, strict=True):
        save_frames(src / "screen" / str(number), frames, first=10)
    rows = np.zeros(8, [("ep", "i8"), ("fr", "i8"), ("traj", "i8"), ("a", "i8"), ("r", "f4")])
    rows["ep"], rows["fr"], rows["traj"] = np.repeat([3, 4], 4), np.tile(np.arange(13, 17), 2), 3
    np.save(made(src / "trajectory/3.npy"), rows)
    assert_holds(convert(src, drop=[dropped]), [{"obs": frames[3:]} for frames in screens])
