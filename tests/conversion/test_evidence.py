"""Sources in which the first reading is wrong, and only a second look shows it."""

import json

import h5py
import numpy as np
import pytest
from conversion.sources import (
    assert_holds,
    convert,
    convert_listing,
    convert_losing,
    joined,
    made,
    pictures,
    refusal,
    save_csv,
    save_frames,
    save_json,
    save_npzs,
    save_pickle,
    walk,
    with_flag,
)
from recording_data import write_video

import rolloutstore as rs


def walks(*lengths):
    return [
        {"obs": walk(steps, 4, seed), "action": walk(steps, 2, 99 + seed), "reward": walk(steps, 1, seed)[:, 0]}
        for seed, steps in enumerate(lengths)
    ]


def save_chunks(src, flat, rows=50, name="part-{}.npz"):
    for number, at in enumerate(range(0, len(flat["obs"]), rows)):
        np.savez(src / name.format(number), **{key: array[at : at + rows] for key, array in flat.items()})


def grid_paths(starts, seed=0):
    """The positions of an agent that wanders to the corner (4, 4)."""
    rng, paths = np.random.default_rng(seed), []
    for start in starts:
        path = [np.array(start)]
        while path[-1].sum() < 7:
            move = rng.choice([(1, 0), (0, 1), (-1, 0), (0, -1)], p=[0.4, 0.4, 0.1, 0.1])
            path.append(np.clip(path[-1] + move, 0, 4))
        paths.append(np.array(path))
    return paths


GRID_STATES = {
    "positions": lambda path: {"obs": path},
    "numbers": lambda path: {"obs": path @ [5, 1]},
    "one_hot": lambda path: {"obs": np.eye(25, dtype="f4")[path @ [5, 1]]},
    "columns": lambda path: {"x": path[:, 0], "y": path[:, 1]},
}


@pytest.mark.parametrize("kind", GRID_STATES)
def test_a_grid_world_s_resets_are_jumps(src, kind):
    truth = [GRID_STATES[kind](path) | {"action": np.zeros(len(path))} for path in grid_paths([(0, 0)] * 6)]
    np.savez(src / "a.npz", **joined(truth))
    refusal(src, "for 6 episodes", "--boundaries jumps")
    assert_holds(convert(src, boundaries="jumps"), truth)


def test_a_grid_world_may_start_anywhere_and_may_never_reset(src):
    truth = [{"obs": path} for path in grid_paths([(0, 1), (2, 0), (1, 1), (0, 2), (1, 0)])]
    np.savez(src / "a.npz", **joined(truth))
    refusal(src, "for 5 episodes", "--boundaries jumps")
    moves = np.random.default_rng(0).choice([(1, 0), (0, 1), (-1, 0), (0, -1)], 300)
    np.savez(src / "a.npz", obs=np.cumsum(moves, 0))
    assert len(convert(src)) == 1


def test_the_first_jump_may_come_late(src):
    np.savez(src / "a.npz", obs=np.concatenate([walk(60_000, 4, 0), walk(100, 4, 1) + 500]))
    refusal(src, "step 60,000", "--boundaries jumps")


def test_one_file_may_lack_the_period_of_the_others(src):
    for number in range(11):
        np.savez(src / f"batch{number}.npz", **joined(walks(200) if number == 3 else walks(50, 50, 50, 50)))
    assert sorted(map(len, convert(src))) == [50] * 40 + [200]


def test_a_list_of_last_rows_may_have_an_unfinished_episode_after_it(src):
    truth = walks(30, 40, 50, 35)
    np.savez(src / "a.npz", **joined(truth), done_idxs=[29, 69, 119])
    assert_holds(convert(src), truth)


@pytest.mark.parametrize("mark", [{"episode_starts": [1, 31, 71, 121]}, {"episode_lengths": [29, 39, 49, 34]}])
def test_offsets_that_miss_the_jumps_are_refused(src, mark):
    np.savez(src / "a.npz", **joined(walks(30, 40, 50, 35)), **mark)
    refusal(src, "4 episodes of 30 to 50 steps, use --boundaries jumps", f"--boundaries {next(iter(mark))}")
    assert_holds(convert(src, boundaries="jumps"), walks(30, 40, 50, 35))


def test_two_episodes_with_one_id_are_refused(src):
    truth = [own | {"step": np.arange(20)} for own in walks(20, 20, 20, 20)]
    np.savez(src / "a.npz", **joined(truth), episode_id=np.repeat([0, 1, 1, 2], 20))
    refusal(src, "--boundaries episode_id,step")
    assert_holds(convert(src, boundaries="episode_id,step"), truth)


@pytest.mark.parametrize("has_ids", [True, False])
def test_an_episode_may_fill_many_chunks(src, has_ids):
    truth = walks(330, 270)
    truth = [own | {"episode_id": np.full(len(own["obs"]), at)} for at, own in enumerate(truth)] if has_ids else truth
    save_chunks(src, joined(truth if has_ids else with_flag(truth)))
    assert_holds(convert(src), truth)


def test_chunks_may_have_their_columns_in_several_files(src):
    truth = with_flag([own | {"z": own["obs"] * 2} for own in walks(30, 40, 50, 35, 45)])
    flat = joined(truth)
    for number, rows in enumerate(np.split(flat.pop("z"), 4)):
        np.save(src / f"z{number}.npy", rows)
    save_chunks(src, flat)
    assert_holds(convert(src), truth)


@pytest.mark.parametrize("extra", [{"force": np.ones(50)}, {"epsilon": 0.1}])
def test_what_only_a_later_chunk_has_is_not_lost(src, extra):
    truth = with_flag(walks(70, 90, 60, 80))
    save_chunks(src, joined(truth))
    np.savez(src / "part-4.npz", **dict(np.load(src / "part-4.npz")), **extra)
    refusal(src, f"--drop {next(iter(extra))}")
    assert_holds(convert(src, drop=list(extra)), truth)


def test_a_missing_chunk_is_refused(src):
    save_chunks(src, joined(with_flag(walks(70, 190, 40))))
    (src / "part-3.npz").unlink()
    refusal(src, "between part-2.npz and part-4.npz", "--boundaries done")
    assert [*map(len, convert(src, boundaries="done"))] == [70, 140, 40]


def test_files_whose_rows_have_different_orders_are_refused(src):
    for number, steps in enumerate((20, 23)):
        save_csv(src / f"ep{number}/arm.csv", {"step": range(steps), "x": np.arange(steps) / 2})
        save_csv(src / f"ep{number}/log.csv", {"step": range(steps)[::-1], "action": np.arange(steps)[::-1] / 2})
    refusal(src, "different orders")


def test_a_log_with_its_newest_row_first_is_refused(src):
    save_csv(src / "ep0.csv", {"timestamp": 1.79e9 - np.arange(20) / 8, "action": -np.arange(20.0)})
    refusal(src, 'order = "timestamp"')
    store = convert(src, recipe='layout = [{order = "timestamp"}]')
    assert store[0]["action"][:].tolist() == list(range(-19, 1))


def test_a_listed_episode_with_shuffled_steps_is_refused(src):
    save_json(src / "a.json", [[{"step": t, "obs": [t, 0.5], "action": 1} for t in (0, 1, 3, 2, 4)]] * 3)
    refusal(src, 'order = "step"')
    assert convert(src, recipe='layout = [{order = "step"}]')[2]["obs"][:][:, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_log_that_lost_a_row_finds_its_frames_by_their_numbers(src):
    frames, steps = pictures(np.random.default_rng(0), 9), [0, 1, 2, 4, 5, 6, 7, 8]
    save_frames(src / "rgb", frames)
    save_csv(src / "log.csv", {"step": steps, "action": np.arange(8) / 2})
    assert_holds(convert_losing(src, "frames between"), [{"obs": frames[steps]}])


def test_series_that_each_lost_a_file_are_not_paired_by_order(src):
    frames = pictures(np.random.default_rng(0), 100).reshape(5, 20, 12, 16, 3)
    for number, episode in enumerate(walks(*[20] * 5)):
        if number != 1:
            np.savez(made(src / f"data/{number}.npz"), **episode)
        if number != 3:
            save_frames(src / f"video/{number}", frames[number])
    refusal(src, "1, 3", 'frames_by = "order"', 'frames_by = "number"')
    assert len(convert(src, recipe='layout = [{frames_by = "order"}]')) == 4
    with pytest.warns(rs.RolloutStoreWarning, match="skipped"):
        store = convert(src, recipe='layout = [{frames_by = "number"}]', on_error="skip")
    assert_holds(store, [{"image": frames[number]} for number in (0, 2, 4)])


def test_a_table_of_episodes_tells_folders_apart(src):
    save_npzs(src / "train", walks(9, 10, 11))
    save_npzs(src / "val", walks(12, 13))
    names = [f"{folder}/episode_{at}.npz" for folder, count in (("train", 3), ("val", 2)) for at in range(count)]
    save_csv(src / "index.csv", {"file": names, "score": range(5)})
    assert [episode.meta["score"] for episode in convert(src)] == [0, 1, 2, 3, 4]
    save_csv(src / "index.csv", {"file": names[:3], "score": range(3)})
    assert "score" not in convert_listing(src, "index.csv")[3].meta


def test_skipping_a_file_does_not_hide_data_that_is_left_over(src):
    save_npzs(src, walks(20, 21, 22, 23))
    for number in range(4):
        np.save(made(src / f"touch/t{100 + 7 * number}.npy"), walk(200 + number, 3, number))
    (src / "episode_2.npz").write_bytes(b"PK\3\4")
    refusal(src, "--drop 'touch/t*.npy'", on_error="skip")


def test_a_date_that_nanoseconds_cannot_hold_is_refused(src):
    save_npzs(src, [walks(5)[0] | {"day": np.array(["2500-01-01"] * 5, "M8[D]")}])
    refusal(src, "'day'", "nanoseconds")


def test_keys_that_are_spelled_alike_are_both_kept(src):
    save_pickle(src / "ep0.pkl", walks(9)[0] | {1: np.arange(9), "1": -np.arange(9)})
    assert_holds(convert(src), [{"1": np.arange(9), "1_": -np.arange(9)}])


def test_large_integers_stay_exact_where_rows_are_missing(src):
    steps = [{"obs": [0.5, 1], "action": 1, "ids": [2**60 + 1, 3] if t % 2 else None} for t in range(9)]
    (src / "ep0.json").write_text(json.dumps(steps))
    assert convert(src)[0]["ids"][1].tolist() == [2**60 + 1, 3]


def test_frames_that_start_again_after_each_reward_are_jumps(src):
    boards = np.eye(25, dtype="u1").reshape(25, 5, 5, 1).repeat(3, axis=3)
    paths = grid_paths([(0, 0)] * 4)
    truth = [{"obs": boards[path @ [5, 1]], "reward": 1.0 * (path.sum(axis=1) == 7)} for path in paths]
    np.savez(src / "a.npz", **joined(truth))
    refusal(src, "for 4 episodes", "--boundaries jumps")
    assert_holds(convert(src, boundaries="jumps"), truth)


def test_one_log_among_many_may_be_interleaved(src):
    columns = {"env_id": np.repeat([0, 1], 30), "step": np.tile(np.arange(30), 2), "done": np.arange(60) % 30 == 29}
    for number in range(11):
        order = np.argsort(columns["step"], kind="stable") if number == 3 else slice(None)
        np.savez(src / f"log{number}.npz", **{k: v[order] for k, v in (joined(walks(30, 30)) | columns).items()})
    assert_holds(convert(src), walks(30, 30) * 11)


def test_a_file_that_lost_a_row_is_not_taken_to_lack_the_final_one(src):
    for number in range(2):
        save_csv(src / f"ep{number}/arm.csv", {"step": range(21), "x": np.arange(21) / 2})
        save_csv(src / f"ep{number}/log.csv", {"step": np.delete(range(21), 5), "action": np.arange(20) / 2})
    refusal(src, "differ at step 5", "lost rows")


def test_files_that_list_other_episodes_are_not_paired_by_order(src):
    truth = walks(*[20] * 5)
    for key, numbers in (("obs", (0, 1, 2, 4)), ("action", (0, 1, 3, 4))):
        save_pickle(src / f"{key}.pkl", {f"demo_{at}": {key: truth[at][key]} for at in numbers})
    refusal(src, "--drop demo_2,demo_3")
    kept = [{key: truth[at][key] for key in ("obs", "action")} for at in (0, 1, 4)]
    assert_holds(convert(src, drop=["demo_2", "demo_3"]), kept)


def test_an_episode_that_lost_its_frames_does_not_get_another_s(src):
    save_pickle(src / "a.pkl", {f"demo_{at}": walks(20)[0] | {"reward": np.full(20, at)} for at in (0, 1, 2, 4, 5)})
    for number in (0, 1, 3, 4, 5):
        save_frames(src / f"video/demo_{number}", pictures(np.random.default_rng(number), 20))
    refusal(src, "demo_2", "'image'")


def save_cameras(src, *cameras):
    """Each camera is a pattern of names, its first number and its count. A frame shows its number."""
    np.savez(made(src / "ep0/data.npz"), action=walk(20, 2, 0))
    for name, first, count in cameras:
        save_frames(src / "ep0", shades(range(first, first + count)), name, first)


def shades(numbers):
    return np.array([np.full((8, 8, 3), number % 256, "u1") for number in numbers])


@pytest.mark.parametrize("count", [20, 21])
@pytest.mark.parametrize("names", [("cam1/{}.png", "cam2/{}.png"), ("{:04}_left.png", "{:04}_right.png")])
def test_cameras_whose_numbers_are_shifted_are_refused(src, names, count):
    save_cameras(src, (names[0], 0, count), (names[1], 1, 20))
    refusal(src, names[0].format(0), names[1].format(1), 'frame_numbers = "none"')
    assert len(convert(src, recipe='layout = [{frame_numbers = "none"}]')[0]) == 20


@pytest.mark.parametrize(
    "cameras",
    [
        [("cam1/{}.png", 1043, 20), ("cam2/{}.png", 1047, 20)],
        [("cam1/{}.png", 0, 20), ("cam2/{}.png", 20, 20)],
        [("cam1/{}.png", 1, 21), ("cam2/{}.png", 1, 20)],
        [("rgb/{}.png", 0, 20), ("depth/frame{:04}.png", 1, 20)],
        [("rgb/{}.png", 0, 20), ("next_rgb/{}.png", 1, 20)],
    ],
)
def test_cameras_may_count_in_their_own_ways(src, cameras):
    save_cameras(src, *cameras)
    assert len(convert(src)[0]) == 20


def keyed_steps(numbers, last=()):
    return {f"step_{t}": {"obs": [t / 2, 1], "action": 1, "done": t in last} for t in numbers}


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_hole_among_the_keys_of_steps_is_refused(src, is_listed):
    steps = keyed_steps(np.delete(range(20), 7))
    save_pickle(src / "a.pkl", {"demo_0": keyed_steps(range(19)), "demo_1": steps} if is_listed else steps)
    way = refusal(src, "'step_6' and 'step_8'").partition("--boundaries ")[2].split()[0]
    assert {*map(len, convert(src, boundaries=way))} == {19}


@pytest.mark.parametrize(
    ("content", "lengths"),
    [
        (keyed_steps([*range(0, 100, 5), 98]), [21]),
        (keyed_steps(np.arange(20) * 100 // 3), [20]),
        (keyed_steps(np.delete(range(21), 10), last=(9, 20)), [10, 10]),
        (walks(40)[0] | {"contacts": {f"step_{t}": [0.5, t] for t in (*range(3, 9), *range(20, 26))}}, [40]),
    ],
)
def test_the_keys_of_steps_may_skip_numbers_where_no_step_is_lost(src, content, lengths):
    save_pickle(src / "a.pkl", content)
    assert [*map(len, convert(src))] == lengths


def test_the_keys_of_steps_may_be_times_with_a_decimal_point(src):
    save_pickle(src / "a.pkl", {t / 20: {"obs": [t / 2, 1], "action": t} for t in range(40)})
    assert_holds(convert(src), [{"action": np.arange(40)}])


def save_repeating(src, episodes, room=60):
    def padded(rows, steps):
        return rows[np.minimum(np.arange(room + len(rows) - steps), len(rows) - 1)]

    np.savez(src / "a.npz", **{k: [padded(own[k], len(own["reward"])) for own in episodes] for k in episodes[0]})


@pytest.mark.parametrize("final", [0, 1])
def test_padding_that_repeats_the_last_row_is_refused(src, final):
    truth = [own | {"obs": walk(len(own["obs"]) + final, 4, 7)} for own in walks(30, 40, 60, 35, 58)]
    save_repeating(src, truth)
    refusal(src, 'padding = "repeats"', 'padding = "none"')
    assert_holds(convert(src, recipe='layout = [{padding = "repeats"}]'), truth)
    assert {*map(len, convert(src, recipe='layout = [{padding = "none"}]'))} == {60}


RESTS = {
    "settles": lambda obs: {"obs": obs[0] + 0.7 ** np.arange(len(obs))[:, None] * obs[1]},
    "scripted": lambda obs: {"obs": np.linspace(obs[0], -obs[0], len(obs))},
    "crashes": lambda obs: {"obs": np.hstack([obs, np.diff(obs, axis=0, append=obs[-1:])])},
    "lets_go": lambda obs: {"action": np.vstack([obs[:-1, :2], [0, 0]])},
    "grid": lambda obs: {"obs": np.cumsum(np.eye(4)[np.arange(len(obs)) % 4], 0)},
    "constant": lambda obs: {"obs": np.ones_like(obs)},
}


@pytest.mark.parametrize("kind", RESTS)
def test_a_state_that_comes_to_rest_is_no_padding(src, kind):
    save_repeating(src, [own | RESTS[kind](own["obs"]) for own in walks(30, 40, 45, 35)])
    assert [*map(len, convert(src))] == [60] * 4


STAMPS = {
    "point": lambda s, ms: f"{1790000000 + s}.{ms}",
    "underscore": lambda s, ms: f"{1790000000 + s}_{ms}",
    "padded": lambda s, ms: f"{1790000000 + s}_{ms:03}",
    "date": lambda s, ms: f"2026-09-21_14-13-{20 + s}-{ms}",
    "dotted_date": lambda s, ms: f"2026-09-21_14-13-{20 + s}.{ms}",
    "float": lambda s, ms: f"{1790000000 + s + ms / 1000}",
}


@pytest.mark.parametrize("times", [np.arange(40) * 80, 37 + np.arange(40) * 100, np.arange(40) * 125])
@pytest.mark.parametrize("kind", STAMPS)
def test_milliseconds_in_names_may_lack_their_zeros(src, kind, times):
    for frame, time in zip(shades(range(40)), times.tolist(), strict=True):
        save_frames(src / "cam", [frame], STAMPS[kind](*divmod(time, 1000)) + ".png")
    save_csv(src / "log.csv", {"timestamp": 1.79e9 + np.arange(600) / 100, "action": np.arange(600)})
    assert_holds(convert(src), [{"obs": shades(range(40)), "action": (times + 1) // 10}])


@pytest.mark.parametrize("name", ["17900000{}0_{{}}0.png", "20260921_1413{}0_{{}}0.png", "00000{}_{{}}0.png"])
def test_a_number_after_an_episode_s_time_may_count_its_steps(src, name):
    for number in range(3):
        save_frames(src, shades(range(90)), name.format(number), first=1)
    assert_holds(convert(src), [{"obs": shades(range(90))}] * 3)


@pytest.mark.parametrize("odd", [{"a": 1000, "b": 1000}, {"b": 1000}])
def test_one_file_among_many_may_have_other_units_of_time(src, odd):
    for number in range(11):
        a, b = (odd.get(name, 1) if number == 3 else 1 for name in "ab")
        streams = {"a/t": np.arange(60) / 30 * a, "b/t": np.arange(200) / 100 * b, "b/f": np.arange(200.0)}
        np.savez(src / f"ep{number}.npz", **streams, **{"a/q": walk(60, 4, number)})
    store = convert(src)
    assert_holds(store, [{"b/f": np.arange(60) * 10 // 3 * 1.0}] * 11)
    assert np.allclose(store[3]["time"][:], np.arange(60) / 30)


def test_a_reward_before_the_action_is_refused(src):
    (truth,) = walks(40)
    save_pickle(src / "a.pkl", list(zip(truth["obs"], truth["reward"], truth["action"], strict=True)))
    refusal(src, "--rename field_1=reward", "--rename field_1=action")
    assert_holds(convert(src, rename={"field_1": "reward"}), [truth])
    assert_holds(convert(src, rename={"field_1": "action"}), [{"action": truth["reward"]}])


@pytest.mark.parametrize("action", [np.arange(40) % 3, np.arange(40.0) % 3, walk(40, 1, 0)])
def test_an_action_may_have_a_vector_after_it(src, action):
    save_pickle(src / "a.pkl", list(zip(walk(40, 4, 1), action, walk(40, 3, 2), strict=True)))
    assert_holds(convert(src), [{"action": action}])


@pytest.mark.parametrize("order", [("reward", "done"), ("done", "reward")])
def test_next_observations_tell_an_end_flag_from_a_reward_of_zeros_and_ones(src, order):
    rows, truth = np.arange(30), []
    for obs in (walk(31, 4, seed) for seed in range(3)):
        flags = {"reward": 1.0 * (rows % 7 == 3), "done": 1.0 * (rows == 29)}
        truth.append({"obs": obs[:-1], "action": rows % 3, **{key: flags[key] for key in order}, "next_obs": obs[1:]})
    save_pickle(src / "a.pkl", list(zip(*joined(truth).values(), strict=True)))
    assert_holds(convert(src), truth)


@pytest.mark.parametrize("layout", ["flat", "listed", "stacked"])
def test_a_setting_may_be_as_long_as_there_are_episodes(src, layout):
    truth = with_flag(walks(30, 30))
    stacked = {key: np.stack([own[key] for own in truth]) for key in truth[0]}
    content = {"flat": joined(truth), "listed": {"episodes": truth}, "stacked": stacked}[layout]
    beside = {"action_low": [-1.0, -2], "max_height": [3.0, 4], "reward_mean": [5.0, 6], "obs_std": [7.0, 8]}
    save_pickle(src / "a.pkl", content | beside)
    meta = convert(src)[1].meta
    assert [np.asarray(meta[key]).tolist() for key in beside] == [[-1, -2], 4, 6, 8]


@pytest.mark.parametrize("clock", [10, None])
@pytest.mark.parametrize("mark", [{"done": np.arange(300) % 100 == 99}, {"episode_id": np.arange(300) // 100}])
def test_one_video_may_run_beside_a_faster_log_of_several_episodes(src, mark, clock):
    write_video(src / "cam.mp4", range(90))
    save_csv(src / "log.csv", {"timestamp": np.arange(300) / 100, "action": np.arange(300), **mark})
    actions = np.arange(30) * 10 if clock else np.arange(90) * 10 // 3
    store = convert(src, clock=clock)
    assert_holds(store, [{"action": own} for own in np.split(actions, 3)])
    assert len(store[2]["obs"]) == len(actions) // 3


def test_the_attributes_of_datasets_are_listed(src):
    with h5py.File(src / "a.h5", "w") as file:
        for number, episode in enumerate(walks(9, 12)):
            file.create_group(f"demo_{number}").update(episode)
            file[f"demo_{number}/action"].attrs["units"] = "rad"
    assert_holds(convert_listing(src, "the attribute 'units' of 'demo_#/action'"), walks(9, 12))
