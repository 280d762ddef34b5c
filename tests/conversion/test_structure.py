"""Structure and evidence decide what a source holds, whatever its files and keys are called."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversion.sources import (
    assert_holds,
    convert,
    convert_listing,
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
)

LENGTHS = (21, 34, 27)
POSES = [{"pose": walk(steps, 4, steps), "grip": walk(steps, 1, steps + 1)[:, 0]} for steps in LENGTHS]
FILMS = [pictures(np.random.default_rng(steps), steps) for steps in LENGTHS]
FILMED = [episode | {"obs": frames} for episode, frames in zip(POSES, FILMS, strict=True)]
LAST_ROWS = np.cumsum(LENGTHS) - 1


@pytest.mark.parametrize("name", ["{n}/{key}.npy", "{key}/{n}.npy", "take{n}_{key}.txt", "{n}/{key}.json"])
def test_sibling_files_of_one_length_are_columns(src, name):
    for number, episode in enumerate(POSES):
        for key, rows in episode.items():
            path = made(src / name.format(n=number, key=key))
            {".npy": np.save, ".txt": np.savetxt, ".json": save_json}[path.suffix](path, rows)
    store = convert(src)
    assert [len(episode) for episode in store] == list(LENGTHS)
    for key in POSES[0]:
        column = next(own for own in store.schema if own.endswith(key))
        assert np.array_equal(store[1][column][:], POSES[1][key])


def test_two_logs_with_the_same_columns_are_one_episode(src):
    for number, episode in enumerate(POSES):
        save_csv(src / f"{number}/leader.csv", {"q": episode["grip"], "v": episode["grip"] * 2})
        save_csv(src / f"{number}/follower.csv", {"q": episode["grip"] + 1, "v": episode["grip"] * 3})
    assert_holds(convert(src), [{"leader/q": e["grip"], "follower/q": e["grip"] + 1} for e in POSES])


def test_numbered_runs_are_no_columns(src):
    for seed in (0, 1):
        for number, episode in enumerate(POSES):
            np.save(made(src / f"seed{seed}/states_{number}.npy"), episode["pose"] + seed)
    assert_holds(convert(src), [{"obs": episode["pose"] + seed} for seed in (0, 1) for episode in POSES])


@pytest.mark.parametrize("suffix", [".json", ".json.gz", ".pkl"])
def test_a_file_for_each_step_beside_frames(src, suffix):
    for number, episode in enumerate(FILMED):
        save_frames(src / f"route_{number}/rgb", episode["obs"], "{:04}.png")
        for step, (pose, grip) in enumerate(zip(episode["pose"], episode["grip"], strict=True)):
            save = save_pickle if suffix == ".pkl" else save_json
            save(src / f"route_{number}/measured/{step:04}{suffix}", {"pose": pose, "grip": float(grip)})
    assert_holds(convert(src), FILMED)


def test_an_array_for_each_step_is_a_column(src):
    clouds = [np.random.default_rng(steps).random((steps, 50, 3)) for steps in LENGTHS]
    for number, episode in enumerate(POSES):
        np.savez(made(src / f"{number}/log.npz"), **episode)
        for step, cloud in enumerate(clouds[number]):
            np.save(made(src / f"{number}/scanner/{step}.npy"), cloud)
    assert_holds(convert(src), [episode | {"scanner": own} for episode, own in zip(POSES, clouds, strict=True)])


def test_keys_that_number_steps(src):
    for number, episode in enumerate(POSES):
        steps = zip(episode["pose"], episode["grip"].tolist(), strict=True)
        save_json(src / f"ep{number}.json", {t: {"pose": pose, "grip": grip} for t, (pose, grip) in enumerate(steps)})
    assert_holds(convert(src), POSES)


def test_keys_with_the_step_in_their_middle(src):
    for number, episode in enumerate(FILMED):
        with h5py.File(src / f"match_{number}.h5", "w") as file:
            file.update({f"frame_{t}_x": frame for t, frame in enumerate(episode["obs"])})
            file.update({f"label{t}": pose for t, pose in enumerate(episode["pose"])})
    assert_holds(convert(src), [{"frame_x": episode["obs"], "label": episode["pose"]} for episode in FILMED])


def test_records_with_a_counter_are_steps_though_they_have_lists(src):
    steps = [{"tick": t, "yaw": t / 2, "seen": [{"kind": "tree"}] * (t // 4)} for t in range(20)]
    save_json(src / "log.json", steps)
    assert_holds(convert(src), [{"yaw": np.arange(20) / 2}])


def test_pairs_of_vectors_are_parts_of_a_step(src):
    for number, episode in enumerate(POSES):
        save_pickle(src / f"action/{number}.pkl", [{"pick": (pose[:3], pose)} for pose in episode["pose"]])
        save_pickle(src / f"depth/{number}.pkl", np.ones((LENGTHS[number], 2, 8, 8)))
    assert_holds(convert(src), [{"action/pick/1": episode["pose"]} for episode in POSES])


@pytest.mark.parametrize(
    "marks",
    [
        {"cut": np.isin(np.arange(sum(LENGTHS)), LAST_ROWS)},
        {"take": np.repeat([7, 3, 5], LENGTHS)},
        {"clock": np.concatenate([np.arange(steps) for steps in LENGTHS])},
        {"stops": LAST_ROWS + 1},
        {"sizes": np.array(LENGTHS)},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_a_mark_of_any_name_cuts_where_the_state_jumps(src, marks):
    np.savez(src / "a.npz", **joined(POSES), **marks)
    assert_holds(convert(src), POSES)


def test_a_flag_at_which_the_state_runs_on_cuts_nothing(src):
    np.savez(src / "a.npz", **POSES[1], contact=np.arange(34) % 11 == 0)
    assert_holds(convert(src), POSES[1:2])


def test_a_change_of_scene_is_no_reset(src):
    frames = np.repeat(np.uint8([*range(30), *range(200, 230)]), 64).reshape(60, 8, 8)
    np.savez(src / "a.npz", screen=frames, keys=np.random.default_rng(0).integers(0, 3, 60))
    assert_holds(convert(src), [{"screen": frames}])


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_episodes_that_span_files(src, is_shuffled):
    truth = [
        {"grip": episode["grip"], "episode_id": np.full(steps, number), "step": np.arange(steps)}
        for number, (episode, steps) in enumerate(zip(POSES, LENGTHS, strict=True))
    ]
    order = np.random.default_rng(0).permutation(sum(LENGTHS)) if is_shuffled else np.arange(sum(LENGTHS))
    for number, rows in enumerate(np.array_split(order, 3)):
        pq.write_table(pa.table({key: own[rows] for key, own in joined(truth).items()}), src / f"part-{number}.parquet")
    assert_holds(sorted(convert(src), key=lambda episode: episode["episode_id"][0]), truth)


def test_environments_side_by_side_are_told_by_their_smooth_axis_and_flags(src):
    lanes = [[walk(steps, 4, steps) for steps in lengths] for lengths in ((40, 24), (20, 30, 14), (10, 54))]
    done = [np.isin(np.arange(64), np.cumsum([len(own) for own in lane]) - 1) for lane in lanes]
    obs = np.stack([np.concatenate(lane) for lane in lanes], 1)
    np.savez(src / "a.npz", obs=obs, reward=np.ones((64, 3)), done=np.stack(done, 1))
    assert_holds(convert(src), [{"obs": own} for lane in lanes for own in lane])


@pytest.mark.parametrize("name", ["{n}/cam{c}/{{}}.png", "cam_{c}/{n}/{{}}.png", "{n}/{{:03}}_{c}.png"])
def test_cameras_whose_names_have_digits(src, name):
    for number, frames in enumerate(FILMS):
        for camera in (1, 2):
            save_frames(src, frames // camera, name.format(n=number, c=camera))
    store = convert(src)
    first, second = store.schema
    assert_holds(store, [{first: frames, second: frames // 2} for frames in FILMS])


def test_a_table_of_episodes_gives_each_its_values(src):
    for name, episode in zip(("ann", "bob", "cy"), POSES, strict=True):
        np.savez(src / f"{name}.npz", **episode)
    save_csv(src / "index.csv", {"file": ["cy.npz", "ann.npz", "bob.npz"], "score": [3, 1, 2]})
    store = convert(src)
    assert_holds(store, POSES)
    assert [episode.meta["score"] for episode in store] == [1, 2, 3]


def test_a_description_lists_the_episodes_of_its_file(src):
    with h5py.File(src / "demos.h5", "w") as file:
        file.update({f"traj_{n}/{key}": rows for n, episode in enumerate(POSES) for key, rows in episode.items()})
    save_json(src / "demos.json", {"size": [64, 64, 3], "episodes": [{"seed": seed} for seed in (5, 6, 7)]})
    store = convert(src)
    assert [episode.meta["episodes/seed"] for episode in store] == [5, 6, 7]
    assert store.attrs["size"] == [64, 64, 3]


def test_a_file_with_most_of_the_columns_is_not_passed_over(src):
    np.savez(src / "widowx.npz", **POSES[0], speed=POSES[0]["grip"])
    np.savez(src / "fetch.npz", **{key: rows[:9] for key, rows in POSES[1].items()})
    refusal(src, "speed")
    assert len(convert(src, drop="speed")) == 2


def test_files_that_grow_with_the_episodes_stop_the_conversion_until_dropped(src):
    for number, episode in enumerate(POSES):
        np.savez(made(src / f"{number}/log.npz"), **episode)
        (src / f"{number}/touch.bin").write_bytes(bytes(range(200)))
    save_json(src / "config.json", {"rate": 30})
    refusal(src, "touch.bin", "--drop")
    assert_holds(convert_listing(src, "config.json", drop="touch.bin"), POSES)


def test_the_report_fits_on_a_screen_and_repeats_no_line(src):
    for number in range(12):
        columns = {f"sensor_{chr(97 + k % 26)}{k // 26}": np.ones((9 + number, k + 1)) * number for k in range(60)}
        np.savez(src / f"ep_{number}.npz", **columns, actions=np.ones(9 + number))
        (src / f"note_{chr(97 + number)}.{chr(97 + number)}x").write_bytes(b"\0\1")
    lines = str(convert(src, dry_run=True)).splitlines()
    assert len(set(lines)) == len(lines) <= 30


def test_a_copy_in_another_format_is_refused_and_a_repeated_run_is_not(src):
    truth = [{"obs": episode["pose"], "action": episode["pose"] * 2} for episode in POSES]
    assert_holds(convert(save_npzs(src, truth * 2)), truth * 2)
    save_pickle(src / "all.pkl", truth)
    refusal(src, "twice")
    assert_holds(convert(src, drop="*.npz"), truth)


@pytest.mark.parametrize("folders", [("train", "val"), ("pick", "push")])
def test_folders_of_splits_or_tasks_are_no_columns(src, folders):
    truth = [{"pose": walk(20, 3, seed), "grip": walk(20, 2, seed)} for seed in range(6)]
    save_npzs(src / folders[0], truth[:3])
    save_npzs(src / folders[1], truth[3:])
    assert_holds(convert(src), truth)


def test_a_score_in_a_file_s_name_gives_no_role(src):
    for number, episode in enumerate(POSES):
        np.save(src / f"traj_{number}_reward_{number - 1.25}.npy", episode["pose"])
    assert_holds(convert(src), [{"obs": episode["pose"]} for episode in POSES])


def test_labels_in_the_names_of_frames_are_kept(src):
    names = [f"{step}_{('left', 'right', 'up')[step * step % 5 % 3]}.png" for step in range(LENGTHS[0])]
    for name, frame in zip(names, FILMS[0], strict=True):
        save_frames(src, [frame], name)
    assert_holds(convert(src), [{"obs": FILMS[0], "obs_file": np.array(names, object)}])


def test_a_return_to_the_first_state_is_a_reset(src):
    swing = np.arange(50)[:, None] * np.sin(np.arange(50)[:, None] / 3 + np.arange(4))
    truth = [{"pose": swing * (1 + number / 9)} for number in range(5)]
    np.savez(src / "a.npz", **joined(truth))
    assert_holds(convert(src), truth)


def test_an_id_and_a_counter_outweigh_one_smooth_number(src):
    save_csv(src / "a.csv", {"game": np.arange(90) // 30, "move": np.arange(90) % 30, "payoff": walk(90, 1, 0)[:, 0]})
    assert [len(episode) for episode in convert(src)] == [30, 30, 30]


def test_a_path_that_circles_is_one_episode(src):
    angle = np.arange(200) * 2 * np.pi / 25
    np.savez(src / "a.npz", pose=np.stack([np.sin(angle), np.cos(angle)], 1))
    assert len(convert(src)) == 1


def test_games_of_one_or_two_steps(src):
    save_csv(src / "a.csv", {"game": [0, 0, 1, 2, 2, 3, 4], "bet": [1, 0, 1, 1, 0, 0, 1]})
    assert [len(episode) for episode in convert(src)] == [2, 1, 2, 1, 1]
