"""Evidence that did not make the cuts settles them, refuses them, or is printed."""

import numpy as np
import pytest
from conversion.sources import assert_holds, convert, convert_losing, joined, refusal, save_npzs, save_pickle


def walks(*lengths, seed=0):
    """Observations that move a little at each step, and jump at a reset."""
    rng, episodes = np.random.default_rng(seed), []
    for steps in lengths:
        walk = rng.normal(size=4) * 3 + np.cumsum(rng.normal(size=(steps + 1, 4)) * 0.05, 0)
        outcome = {"reward": rng.random(steps), "done": np.arange(steps) == steps - 1}
        episodes.append({"obs": walk[:-1], "next_obs": walk[1:], "action": rng.random((steps, 2)), **outcome})
    return episodes


def only(episodes, *names):
    return [{name: episode[name] for name in names} for episode in episodes]


def npz(src, **arrays):
    np.savez_compressed(src / "a.npz", **arrays)
    return src


EPISODES = walks(9, 14, 11, 8)
LANES = [walks(7, 17, seed=1), walks(11, 5, 8, seed=2), walks(15, 9, seed=3)]
SIDE_BY_SIDE = {key: np.stack([joined(lane)[key] for lane in LANES], 1) for key in EPISODES[0]}
IN_TURN = [episode for lane in LANES for episode in lane]


def test_observations_that_break_off_inside_an_episode_are_refused(src):
    save_pickle(src / "a.pkl", only([joined(EPISODES[:2]), *EPISODES[2:]], "obs", "next_obs", "action"))
    assert "skip" not in refusal(src, "step 9 of episode 0", "--boundaries next_obs")
    assert_holds(convert(src, boundaries="next_obs"), only(EPISODES, "obs"))
    assert [*map(len, convert(src, boundaries="file"))] == [23, 11, 8]


def test_two_marks_that_agree_against_the_cuts_are_refused(src):
    flat = joined([e | {"t": np.arange(len(e["obs"]))} for e in only(EPISODES, "obs", "action", "done")])
    refusal(npz(src, **flat, episode_ends=[23, 42]), "'done'", "step 9")
    assert_holds(convert(src, boundaries="t"), only(EPISODES, "obs"))


def test_time_limits_that_the_flags_miss_still_cut(src):
    assert_holds(
        convert(npz(src, **joined(EPISODES) | {"done": np.arange(42) == 8}, timeouts=np.zeros(42))),
        only(EPISODES, "obs"),
    )


def test_flags_on_first_rows(src):
    flat = joined(EPISODES) | {"done": np.roll(joined(EPISODES)["done"], 1) & (np.arange(42) > 0)}
    store = convert(npz(src, **flat))
    assert_holds(store, only(EPISODES, "obs", "reward"))
    assert "done" not in store.schema
    del flat["next_obs"]
    refusal(npz(src, **flat), "first rows", "--rename done=is_first")
    assert_holds(convert(src, rename={"done": "is_first"}), only(EPISODES, "obs", "reward"))


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_gymnasium_s_reset_rows_are_no_steps(src, has_next, is_sparse):
    truth = [e | {"reward": e["reward"] * (e["done"] | (not is_sparse))} for e in EPISODES]
    rows = []
    for episode, following in zip(truth, [*truth[1:], truth[0]], strict=True):
        reset = {"obs": episode["next_obs"][-1:], "next_obs": following["obs"][:1], "action": np.ones((1, 2))}
        rows += [episode, reset | {"reward": np.zeros(1), "done": np.zeros(1, bool)}]
    npz(src, **{key: value for key, value in joined(rows).items() if has_next or key != "next_obs"})
    assert_holds(convert(src) if has_next else convert_losing(src, "reset"), only(truth, "obs", "action", "reward"))


def test_a_first_step_without_reward_is_no_reset_row(src):
    """Here the reset observation is stored as the last step's next one."""
    flat = joined(EPISODES)
    flat |= {"next_obs": np.roll(flat["obs"], -1, 0), "reward": flat["done"] * 1.0}
    assert_holds(convert(npz(src, **flat)), only(EPISODES, "obs"))


def test_next_observations_show_that_the_first_axis_is_time(src):
    assert_holds(convert(npz(src, **SIDE_BY_SIDE)), IN_TURN)
    refusal(npz(src, **{key: SIDE_BY_SIDE[key][:20] for key in ("obs", "action", "reward")}), "time_major")


def test_environments_larger_than_memory_are_reordered_on_disk(src, monkeypatch):
    monkeypatch.setattr("rolloutstore.ingest.rows.BLOCK_BYTES", 200)
    assert_holds(convert(npz(src, **SIDE_BY_SIDE), boundaries="time_major"), IN_TURN)


@pytest.mark.parametrize("mark", ["env_id", "episode"])
def test_an_interleaved_log(src, mark):
    numbered = [
        e | {"episode": np.full(len(e["obs"]), i), "t": np.arange(len(e["obs"]))} for i, e in enumerate(IN_TURN)
    ]
    order = np.arange(72).reshape(3, 24).T.ravel()
    flat = joined(numbered) | {"env_id": np.arange(72) // 24}
    names = ["obs", "action", "reward", "done", *(["t", "episode"] if mark == "episode" else ["env_id"])]
    store = convert(npz(src, **{name: flat[name][order] for name in names}))
    assert_holds(store, only(IN_TURN if mark == "env_id" else [IN_TURN[i] for i in (0, 2, 5, 1, 3, 6, 4)], "obs"))


def test_agents_are_no_episodes(src):
    rng = np.random.default_rng(0)
    truth = [{"obs": rng.random((50, 10, 6)), "action": rng.random((50, 10, 2)), "reward": rng.random((50, 10))}] * 2
    assert_holds(convert(save_npzs(src, truth)), truth)
    np.savez(src / "7.npz", **{key: np.concatenate([rows] * 2) for key, rows in truth[0].items()})
    refusal(src / "7.npz", "ambiguous", "'file'")


def test_a_homemade_ring_is_read_from_its_oldest_row(src):
    ring = {key: np.roll(rows, 12, 0) for key, rows in joined(EPISODES).items()}
    assert_holds(convert(npz(src, **ring, ptr=12, max_size=42)), EPISODES)


def test_a_long_tail_of_zeros_is_no_data(src):
    def with_zeros(episode):
        return {
            key: np.concatenate([rows, np.zeros((20, *rows.shape[1:]), rows.dtype)]) for key, rows in episode.items()
        }

    assert_holds(convert(npz(src, **with_zeros(joined(EPISODES)))), EPISODES)
    listed = save_pickle(src / "listed.pkl", [with_zeros(episode) for episode in only(EPISODES, "obs", "action")])
    refusal(listed, "20 rows", "--trim")
    assert_holds(convert(listed, trim=True), only(EPISODES, "obs", "action"))


@pytest.mark.parametrize("filler", [0, np.nan])
def test_padding_on_the_left(src, filler):
    def padded(rows):
        return np.concatenate([np.full((14 - len(rows), *rows.shape[1:]), filler), rows])

    arrays = {key: np.stack([padded(e[key]) for e in EPISODES]) for key in ("obs", "action", "reward")}
    mask = {"attention_mask": arrays["reward"] > 0} if filler == 0 else {}
    assert_holds(convert(npz(src, **arrays, **mask)), only(EPISODES, *arrays))


def test_episodes_that_a_file_has_twice_are_refused(src):
    refusal(save_pickle(src / "a.pkl", {"memory": EPISODES, "backup": EPISODES}), "twice", "`drop`")
    assert_holds(convert(src, drop="backup"), EPISODES)


def test_episodes_of_one_length_are_found_by_their_jumps(src):
    truth = only(walks(*[25] * 6), "obs", "action")
    assert_holds(convert(npz(src, **joined(truth))), truth)


def test_tuples_that_begin_with_the_action(src):
    paths = [(e["action"], np.concatenate([e["obs"], e["next_obs"][-1:]]), e["reward"]) for e in EPISODES]
    assert_holds(convert(save_pickle(src / "a.pkl", paths)), only(EPISODES, "action", "reward"))
    flat = joined(EPISODES)
    steps = list(zip(flat["action"], flat["obs"], flat["reward"], flat["next_obs"], flat["done"], strict=True))
    assert_holds(convert(save_pickle(src / "a.pkl", steps)), EPISODES)


def test_a_description_is_no_episode(src):
    (src / "run.dat2").write_bytes(bytes(range(256)) * 99)
    (src / "info.json").write_text('{"splits": [{"name": "train", "shards": [25]}]}')
    refusal(src, "run.dat2", "def episodes(path)")


def test_a_folder_s_name_says_nothing_of_the_alignment(src):
    for name in ("thread_0", "other"):
        (src / name).mkdir()
        np.savez(src / name / "rollout_0.npz", **only(EPISODES, "obs", "action", "reward")[0])
        assert convert(src / name).alignment is None


def padded(episodes, steps, side, filler=0):
    def pad(rows):
        blank = np.full((steps - len(rows), *rows.shape[1:]), filler if rows.dtype.kind == "f" else 0, rows.dtype)
        return np.concatenate([blank, rows] if side == "left" else [rows, blank])

    return {name: np.stack([pad(episode[name]) for episode in episodes]) for name in episodes[0]}


@pytest.mark.parametrize("filler", [0, np.nan])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_found_beside_end_flags(src, side, filler):
    truth = only(walks(30, 20, 15), "obs", "action", "reward", "done")
    truth[2]["done"][:] = False  # it ran out of time
    assert_holds(convert(npz(src, **padded(truth, 30, side, filler))), truth)


def test_first_steps_of_zeros_are_no_padding(src):
    truth = [{"obs": np.arange(n), "action": np.arange(n) % 3, "reward": np.arange(n) / 2} for n in (30, 20, 15)]
    assert_holds(convert(npz(src, **padded(truth, 30, "right"))), truth)


@pytest.mark.parametrize("numbered", [False, True])
def test_environments_one_after_another_are_not_one_episode(src, numbered):
    truth = [
        {**episode, "env_id": np.full(20, env), **({"episode": np.zeros(20, int)} if numbered else {})}
        for env, episode in enumerate(only(walks(20, 20), "obs", "action"))
    ]
    assert_holds(convert(npz(src, **joined(truth))), truth)


def test_agents_in_turn_are_asked_about(src):
    rows = only(walks(20), "obs", "action")[0] | {"agent_id": np.arange(20) % 2}
    refusal(npz(src, **rows), 'lanes = "agent_id"')
    store = convert(npz(src, **rows), recipe='[[layout]]\nlanes = "agent_id"\n')
    assert_holds(store, [{name: column[agent::2] for name, column in rows.items()} for agent in (0, 1)])


def test_a_counter_of_floats_cuts(src):
    truth = [{**e, "step": np.arange(len(e["obs"]), dtype=float)} for e in only(walks(9, 12), "obs", "action")]
    assert_holds(convert(npz(src, **joined(truth))), truth)


def test_a_final_row_shows_that_many_short_rows_are_episodes(src):
    rng = np.random.default_rng(0)
    truth = [{"obs": rng.random((9, 3)), "action": rng.random((8, 2)), "reward": rng.random(8)} for _ in range(64)]
    np.savez(src / "7.npz", **{name: np.stack([episode[name] for episode in truth]) for name in truth[0]})
    assert_holds(convert(src), truth)


@pytest.mark.parametrize("side", ["left", "right"])
def test_lengths_keep_the_rows_that_are_not_blank(src, side):
    truth = only(walks(20, 17, 15), "obs", "action", "reward")
    assert_holds(convert(npz(src, **padded(truth, 20, side), lengths=[20, 17, 15])), truth)


def test_rows_out_of_order_are_sorted(src):
    truth = [
        {**episode, "episode": np.full(9, index), "step": np.arange(9)[:: 1 - 2 * index]}
        for index, episode in enumerate(only(walks(9, 9), "obs", "action"))
    ]
    assert_holds(convert(npz(src, **joined(truth))), [truth[0], {key: rows[::-1] for key, rows in truth[1].items()}])


def with_nan(episode):
    """As in a buffer made by np.full, where only floats can be NaN."""
    return {
        key: np.concatenate([rows, np.full((20, *rows.shape[1:]), np.nan if rows.dtype.kind == "f" else 0, rows.dtype)])
        for key, rows in episode.items()
    }


def test_a_tail_of_nan_needs_the_word_of_the_file_or_the_user(src):
    truth = only(EPISODES, "obs", "action", "reward", "done")
    buffer = with_nan(joined(truth))
    refusal(npz(src, **buffer), "NaN", "--trim")
    assert convert(src, boundaries="done").num_steps == 62
    assert_holds(convert(src, trim=True), truth)
    assert_holds(convert(npz(src, **buffer, size=42)), truth)
    assert_holds(convert(save_pickle(src / "listed.pkl", list(map(with_nan, truth))), trim=True), truth)


def test_runs_that_count_their_episodes_anew(src):
    numbers = [(0, 0), (1, 0), (1, 1), (1, 2)]
    truth = [
        {**episode, "run": np.full(len(episode["obs"]), run), "episode": np.full(len(episode["obs"]), number)}
        for episode, (run, number) in zip(only(EPISODES, "obs", "action"), numbers, strict=True)
    ]
    assert_holds(convert(npz(src, **joined(truth))), truth)
    counted = [{**episode, "t": np.arange(len(episode["obs"]))} for episode in truth]
    assert_holds(convert(npz(src, **joined(counted))), counted)
    assert_holds(convert(src, boundaries="episode,run"), counted)


def test_a_button_named_run_marks_nothing(src):
    truth = [{**episode, "run": np.arange(len(episode["obs"])) % 5 > 2} for episode in EPISODES]
    assert_holds(convert(npz(src, **joined(truth))), truth)


@pytest.mark.parametrize("kind", ["mat", "npz"])
def test_a_column_for_each_step(src, kind):
    turned = {key: rows.T * 1.0 for key, rows in joined(EPISODES).items()}
    pytest.importorskip("scipy.io").savemat(src / "a.mat", turned) if kind == "mat" else npz(src, **turned)
    assert 'axes = "time_last"' in str(convert(src, dry_run=True).recipe)
    assert_holds(convert(src), only(EPISODES, "obs", "next_obs", "action", "reward"))
