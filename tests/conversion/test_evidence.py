"""Sources in which the first reading is wrong, and only a second look shows it."""

import json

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
