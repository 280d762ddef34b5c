"""However episodes are arranged in a file, the same ones come out, or the source is refused."""

import numpy as np
import pytest
from conversion.sources import (
    LENGTHS,
    assert_holds,
    convert,
    joined,
    made,
    make_episodes,
    objects,
    refusal,
    save_npzs,
    save_pickle,
    steps_of,
    transitions,
    with_flag,
)

EPISODES = make_episodes()
EQUAL = make_episodes((12,) * 4)
FINAL = make_episodes(final=True)
CHAINED = transitions()
ENDS = np.cumsum(LENGTHS)
ROWS = np.arange(ENDS[-1])


def stacked(episodes):
    return {name: np.stack([episode[name] for episode in episodes]) for name in episodes[0]}


def padded(episodes, rows=20):
    def pad(array, extra):
        return np.concatenate([array, np.zeros((rows + extra - len(array), *array.shape[1:]), array.dtype)])

    return stacked([{k: pad(v, len(v) - len(e["reward"])) for k, v in e.items()} for e in episodes])


def tuples(episodes, order):
    return [tuple(step[name] for name in order.split()) for step in steps_of(episodes)]


def lists(episodes):
    return {name: [episode[name] for episode in episodes] for name in episodes[0]}


def without(episodes, *names):
    return [{key: rows for key, rows in episode.items() if key not in names} for episode in episodes]


ONE_STEP = make_episodes((1, 5, 1))
LAYOUTS = {
    "list of episodes": (FINAL, FINAL),
    "list of equal episodes": (EQUAL, EQUAL),
    "list of episodes without rewards": (without(EQUAL, "reward"), without(EQUAL, "reward")),
    "list with one-step episodes": (ONE_STEP, ONE_STEP),
    "list of one episode": (EPISODES[:1], EPISODES[:1]),
    "episodes under a key": ({"env": "x", "trajectories": EPISODES}, EPISODES),
    "episodes by number": (dict(zip((10, 1, 2), [EPISODES[i] for i in (2, 0, 1)], strict=True)), EPISODES),
    "episodes by task": ({"push": EPISODES[:2], "reach": EPISODES[2:]}, EPISODES),
    "flat splits": ({"a": joined(with_flag(EPISODES[:2])), "b": joined(with_flag(EPISODES[2:]))}, EPISODES),
    "episodes with returns": ([{**e, "reward": 2.5} for e in EQUAL], without(EQUAL, "reward")),
    "episodes as tuples": ([tuple(episode.values()) for episode in EPISODES], EPISODES),
    "episodes of lists": ([{k: list(v) for k, v in e.items()} for e in FINAL], FINAL),
    "episodes of steps": ([steps_of([episode]) for episode in EPISODES], EPISODES),
    "episodes with a list of steps": ([{"steps": steps_of([e]), "won": True} for e in EPISODES], EPISODES),
    "steps, then a final observation": ([[*steps_of([e]), {"obs": e["obs"][-1]}] for e in FINAL], FINAL),
    "episodes of tuples": ([tuples([e], "obs action reward next_obs done") for e in CHAINED], CHAINED),
    "steps": (steps_of(CHAINED), CHAINED),
    "steps without rewards": (without(steps_of(CHAINED), "reward"), without(CHAINED, "reward")),
    "steps in a buffer": ({"memory": steps_of(CHAINED), "capacity": 99}, CHAINED),
    "tuples": (tuples(CHAINED, "obs action reward next_obs done"), CHAINED),
    "tuples, reward last": (tuples(CHAINED, "obs action next_obs reward"), without(CHAINED, "done")),
    "tuples, done before next": (tuples(CHAINED, "obs action reward done next_obs"), CHAINED),
    "tuples, next second": (tuples(CHAINED, "obs next_obs action reward done"), CHAINED),
    "one tuple of arrays": (tuple(joined(with_flag(EPISODES)).values()), with_flag(EPISODES)),
    "float flags": ({**joined(EPISODES), "Terminals": np.isin(ROWS + 1, ENDS) * 1.0}, EPISODES),
    "flags in a column": ({**joined(EPISODES), "dones": np.isin(ROWS + 1, ENDS)[:, None]}, EPISODES),
    "unfinished last episode": ({**joined(EPISODES), "dones": np.isin(ROWS + 1, ENDS[:2])}, EPISODES),
    "starts": ({**joined(EPISODES), "episode_starts": np.isin(ROWS, [0, *ENDS])}, EPISODES),
    "start offsets": ({**joined(EPISODES), "episode_starts": np.array([0, 9, 23])}, EPISODES),
    "ends": ({**joined(EPISODES), "episode_ends": ENDS}, EPISODES),
    "ends, one unfinished": ({**joined(EPISODES), "episode_ends": ENDS[:2]}, EPISODES),
    "lengths": ({**joined(FINAL), "traj_lengths": np.array(LENGTHS)}, FINAL),
    "indices": ({**joined(FINAL), "indices": ENDS[:2]}, FINAL),
    "flags with final rows": (joined(with_flag(FINAL)), FINAL),
    "episode column": ({**joined(EPISODES), "episode_id": np.repeat([7, 3, 9], LENGTHS)}, EPISODES),
    "step counter": ({**joined(EPISODES), "step": np.concatenate([*map(np.arange, LENGTHS)])}, EPISODES),
    "unflagged time limits": ({**joined(CHAINED), "done": ROWS == 8}, without(CHAINED, "done")),
    "half-filled buffer": ({**{k: v[0] for k, v in padded([joined(CHAINED)], 50).items()}, "ptr": 34}, CHAINED),
    "stacked": (stacked(EQUAL), EQUAL),
    "stacked without rewards": (stacked(without(EQUAL, "reward")), without(EQUAL, "reward")),
    "stacked with flags": (stacked(with_flag(EQUAL)), with_flag(EQUAL)),
    "stacked with final rows": (stacked(make_episodes((9, 9), final=True)), make_episodes((9, 9), final=True)),
    "padded": ({**padded(FINAL), "lengths": np.array(LENGTHS)}, FINAL),
    "padded with a mask": ({**padded(EPISODES), "mask": np.arange(20) < np.array(LENGTHS)[:, None]}, EPISODES),
    "padded after a flag": (padded(with_flag(EPISODES)), with_flag(EPISODES)),
    "ragged": ({name: objects(parts) for name, parts in lists(FINAL).items()}, FINAL),
    "ragged lists": (lists(EPISODES), EPISODES),
    "equal lists": (lists(EQUAL), EQUAL),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(src, name):
    saved, truth = LAYOUTS[name]
    assert_holds(convert(save_pickle(src / "data.pkl", saved)), truth)


@pytest.mark.parametrize("ragged", [False, True])
def test_latent_series(src, ragged):
    rng = np.random.default_rng(0)
    shapes = {"mu": (8,), "logvar": (8,), "action": ()}
    lengths = (5, 7, 6) if ragged else (5,) * 60
    truth = [{k: rng.normal(size=(steps, *shape)).astype("f2") for k, shape in shapes.items()} for steps in lengths]
    np.savez(src / "series.npz", **({k: objects(v) for k, v in lists(truth).items()} if ragged else stacked(truth)))
    assert_holds(convert(src), truth)


@pytest.mark.parametrize(("obs", "action"), [((3, 32, 32), (3,)), ((4, 20, 20), (4,)), ((11,), (1, 3)), ((4,), (4,))])
@pytest.mark.parametrize("as_steps", [False, True])
def test_rows_that_look_like_a_second_time_axis_are_steps(src, obs, action, as_steps):
    rng = np.random.default_rng(0)
    truth = {"obs": rng.integers(0, 255, (30, *obs), "u1"), "action": rng.normal(size=(30, *action))}
    steps = [{name: rows[t] for name, rows in truth.items()} for t in range(30)]
    assert_holds(convert(save_pickle(src / "a.pkl", steps if as_steps else truth)), [truth])


def test_uncut_action_plans_are_cut_and_tell_the_alignment(src):
    truth = with_flag(make_episodes((20, 7, 3)), "terminated")
    plans = [
        np.concatenate([e["action"], np.ones((extra, 2), "f4")]) for e, extra in zip(truth, (0, 14, 18), strict=True)
    ]
    store = convert(save_npzs(src, [{**e, "action": plan} for e, plan in zip(truth, plans, strict=True)]))
    assert_holds(store, truth)
    assert store.alignment == "action_first"


def test_alignment_is_set_only_where_the_layout_tells(src):
    dreamer = [{k: v * (np.arange(len(v)) > 0).reshape(-1, *[1] * (v.ndim - 1)) for k, v in e.items()} for e in EQUAL]
    dreamer = [{**episode, "discount": np.ones(12)} for episode in dreamer]
    found = [convert(save_npzs(src / str(i), e)).alignment for i, e in enumerate([EPISODES, FINAL, CHAINED, dreamer])]
    assert found == [None, "obs_first", "obs_first", "action_first"]
    assert convert(src / "0", alignment="action_first").alignment == "action_first"


def test_per_episode_values_are_kept_even_when_as_long_as_an_episode(src):
    truth = make_episodes((3, 8, 2))
    extras = [{"goal": np.arange(3.0) + i, "task": f"t{i}", "score": [0, 0.5, 1][i], "id": i} for i in range(3)]
    store = convert(save_npzs(src, [episode | extra for episode, extra in zip(truth, extras, strict=True)]))
    assert_holds(store, truth)
    assert store[0].meta["goal"].tolist() == [0, 1, 2]
    assert store.episodes.select(["task", "score", "source_id"]).to_pydict() == {
        "task": ["t0", "t1", "t2"],
        "score": [0, 0.5, 1],
        "source_id": [0, 1, 2],
    }


def test_flat_arrays_share_out_their_per_episode_values(src):
    np.savez(src / "a.npz", **joined(with_flag(EPISODES)), returns=np.array([1.5, 2.5, 3.5]), env="pole")
    assert [episode.meta for episode in convert(src)] == [{"returns": r, "env": "pole"} for r in (1.5, 2.5, 3.5)]


def test_integers_first_do_not_make_a_float_column_integer(src):
    for index, rewards in enumerate([[0, 0, 1], [0, 0.25, 1], [None, 1, 2]]):
        save_pickle(src / f"{index}.pkl", [{"obs": np.ones(2), "action": 1, "reward": r} for r in rewards])
    assert_holds(convert(src), [{"reward": np.array(r, "f8")} for r in [[0, 0, 1], [0, 0.25, 1], [np.nan, 1, 2]]])


def test_nested_keys_and_text(src):
    steps = [
        {"Observation": {"pixels": np.full((2, 2), t, "u1"), "say": f"go {t}"}, "reward": 1.0, "info": {"lives": 3}}
        for t in range(4)
    ]
    store = convert(save_pickle(src / "a.pkl", steps))
    assert list(store.schema) == ["obs/pixels", "obs/say", "reward", "info/lives"]
    assert store[0]["obs/say"][:].tolist() == ["go 0", "go 1", "go 2", "go 3"]


def test_two_keys_that_fit_one_name_both_keep_their_own(src):
    np.savez(src / "a.npz", obs=np.ones((5, 2)), acts=np.ones(5), actions=np.zeros(5))
    assert list(convert(src).schema) == ["obs", "acts", "actions"]


def test_what_cannot_be_stored_stops_the_conversion_until_it_is_dropped(src):
    save_pickle(src / "a.pkl", EPISODES[0] | {"contacts": [np.ones((16, 16 + t // 8), np.uint8) for t in range(9)]})
    refusal(src, "shape changes", "--drop contacts")
    report = convert(src, drop="contacts", dry_run=True)
    assert list(report.columns) == list(EPISODES[0])


def test_a_mask_in_a_tuple_ends_no_episode(src):
    steps = [(s["obs"], s["action"], s["reward"], s["next_obs"], 1.0 - s["done"]) for s in steps_of(CHAINED)]
    store = convert(save_pickle(src / "a.pkl", steps))
    assert_holds(store, without(CHAINED, "done"))
    assert "done" not in store.schema


def test_a_flag_that_stays_set_ends_one_episode(src):
    np.savez(src / "a.npz", **EPISODES[1], done=np.arange(14) > 8)
    assert_holds(convert(src), EPISODES[1:2])


def test_vector_environments_are_refused_until_told(src):
    streams = [joined(with_flag(make_episodes(lengths, seed))) for seed, lengths in enumerate([(9, 11), (20,)])]
    np.savez(src / "a.npz", **{name: rows.swapaxes(0, 1) for name, rows in stacked(streams).items()})
    refusal(src, "a.npz", "ambiguous", "time_major")
    assert_holds(convert(src, boundaries="time_major"), make_episodes((9, 11), 0) + make_episodes((20,), 1))


def test_ambiguous_tuples_are_refused_until_told(src):
    steps = [(s["obs"], s["action"], -s["reward"], s["reward"], s["done"]) for s in steps_of(CHAINED)]
    refusal(save_pickle(src / "a.pkl", steps), "rename", "field_2", "field_3")
    assert_holds(convert(src, rename={"field_3": "reward"}), without(CHAINED, "next_obs"))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"episode": ROWS % 2}, ["mixed", "boundaries"]),
        ({"done": ROWS % 9 > 1}, ["one step", "boundaries"]),
        ({"done": ROWS % 3}, ["true and false", "boundaries"]),
        ({"episode_ends": ENDS + 5}, ["episode_ends", "34"]),
        ({"episode_ends": ENDS - 1}, ["one row short"]),
        ({"episode_ends": ENDS, "speed": np.ones(33)}, ["speed", "33", "trim"]),
    ],
)
def test_doubtful_boundaries_are_refused(src, extra, words):
    np.savez(src / "a.npz", **joined(EPISODES), **extra)
    refusal(src, "a.npz", *words)


def test_an_observation_that_changes_shape_is_refused(src):
    steps = [{"obs": np.ones(3 + (t == 4)), "action": 0, "reward": 1.0} for t in range(8)]
    refusal(save_pickle(src / "a.pkl", steps), "a.pkl", "obs", "row 4")


def test_joint_positions_as_wide_as_the_actions_are_no_time_axis(src):
    truth = {"obs/joints": np.ones((20, 14)), "obs/top": np.ones((20, 13, 16, 3), "u1"), "action": np.ones((20, 14))}
    np.savez(src / "a.npz", **truth)
    assert_holds(convert(src), [truth])


def test_stacked_actions_beside_lists_of_dict_observations(src):
    obs = [[{"goal": row} for row in episode["obs"]] for episode in EQUAL]
    save_pickle(src / "a.pkl", {"obs": obs, "acs": stacked(EQUAL)["action"]})
    assert_holds(convert(src), [{"obs/goal": episode["obs"], "action": episode["action"]} for episode in EQUAL])


def test_a_list_of_steps_of_several_environments_is_refused_until_told(src):
    steps = [{"obs": np.full((2, 4), t), "reward": np.ones(2), "done": np.array([t == 3, t == 6])} for t in range(10)]
    refusal(save_pickle(src / "a.pkl", steps), "ambiguous", "time_major")
    assert [episode["obs"][:, 0].tolist() for episode in convert(src, boundaries="time_major")] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7, 8, 9],
        [0, 1, 2, 3, 4, 5, 6],
        [7, 8, 9],
    ]


@pytest.mark.parametrize(
    "step", [{"obs": np.ones(4), "action": 1, "reward": 0.5}, {"rgb": np.ones((9, 9, 3), "u1"), "action": np.ones(7)}]
)
def test_a_file_of_one_step_does_not_pass_for_an_episode(src, step):
    refusal(save_npzs(src, [step]), "episode_0.npz", "one step", "--read")
    assert_holds(convert(save_npzs(src, [step] * 3)), [{key: np.stack([value] * 3) for key, value in step.items()}])


@pytest.mark.parametrize("name", ["ep{n}/{key}.npy", "ep{n}_{key}.npy", "{key}_{n}.npy", "{key}/{n}.npy"])
def test_a_file_for_each_column(src, name):
    truth = [{**episode, "qpos": episode["obs"] * 2} for episode in EPISODES] if name[0] == "e" else EPISODES
    for n, episode in zip((1, 2, 10), truth, strict=True):
        for key, rows in episode.items():
            np.save(made(src / name.format(n=n, key=key)), rows)
    assert_holds(convert(src), truth)


def test_no_episode_crosses_the_seam_of_a_full_ring_buffer(src):
    np.savez(src / "a.npz", **joined(EPISODES), done=ROWS == 8, ptr=23, max_size=34)
    assert_holds(convert(src), EPISODES)
