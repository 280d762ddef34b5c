"""How streams with their own clocks become steps, against brute force."""

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from recording_data import (
    COMMANDS,
    EPOCH,
    JOINTS,
    assert_on_one_clock,
    converted,
    frames,
    latest,
    numbered,
    numbers_in,
    ticks,
    usual_times,
    write_log,
    write_video,
)

import rolloutstore as rs
from rolloutstore.cli.main import main

NAMES = {"camera": "wrist", JOINTS: "arm", COMMANDS: "cmd"}


def write(path, times, **more):
    """`more` has other streams, each as its times and its columns."""
    with h5py.File(path, "w") as file:
        for key, own in times.items():
            file[f"{NAMES[key]}/t"] = own
            file[f"{NAMES[key]}/value"] = frames(len(own)) if key == "camera" else numbered(key, own, 2)
        for name, (own, columns) in more.items():
            file.update({f"{name}/{key}": rows for key, rows in {"t": own, **columns}.items()})
    return times


def refusal(src, *words, **options):
    with pytest.raises(rs.RolloutStoreError) as error:
        converted(src, **options)
    assert all(word in str(error.value) for word in words), error.value
    assert not (src.parent / "out.rollouts").exists()


def verified(src):
    return CliRunner().invoke(main, ["verify", str(src.parent / "out.rollouts"), "--source", str(src)])


@pytest.mark.parametrize("seed", range(12))
def test_random_clocks(src, seed):
    random = np.random.default_rng(seed)
    rates = {
        "camera": random.choice([10, 15, 30]),
        JOINTS: random.choice([50, 125, 500]),
        COMMANDS: random.choice([5, 20]),
    }
    times = {
        key: ticks(rate, 3, EPOCH + random.uniform(0, 0.3), random.uniform(0, 0.15) / rate, random.integers(0, 14, 2))
        for key, rate in rates.items()
    }
    if rates[COMMANDS] == 5:
        times[COMMANDS] = np.append(times[COMMANDS], times[COMMANDS][-1] + np.arange(1, 4) / 5)
    write(src / "a.h5", times)
    store = converted(src)
    assert_on_one_clock(store, [times])
    episode, steps = store[0], store[0]["time"][:]
    rows = (episode["arm/value"][:, 0] - JOINTS).astype(int)
    assert (
        np.allclose(episode["age/arm"][:], steps - times[JOINTS][rows], 0, 1e-6) and not episode["age/wrist"][:].any()
    )
    for step in range(1, len(episode)):
        between = np.arange(rows[step - 1] + 1, rows[step] + 1)
        assert np.array_equal(episode["all/arm/value"][step][:, 0], JOINTS + between)
        assert np.array_equal(episode["all/time/arm"][step], times[JOINTS][between])


def test_the_clock_is_a_camera_else_the_actions_else_the_slowest(src, convert):
    times = usual_times()
    slow = ticks(5, 2.4, EPOCH - 0.1)
    write(src / "a.h5", times, scale=(slow, {"grams": np.arange(len(slow))}))
    for drop, clock, rate in (([], "wrist", 30), (["wrist"], "cmd", 15), (["wrist", "cmd"], "scale", 5)):
        assert f'clock = "{clock}"' in str(convert(dry_run=True, drop=drop).recipe)
        assert convert(clock, drop=drop).attrs["fps"] == rate


@pytest.mark.parametrize("clock", ["cmd", "/cmd", "cmd/value"])
def test_a_named_clock(src, clock):
    times = write(src / "a.h5", usual_times())
    assert_on_one_clock(converted(src, clock=clock), [times], COMMANDS)


def test_a_rate_on_the_command_line_and_from_the_saved_recipe(src, convert, tmp_path):
    times = write(src / "a.h5", usual_times())
    options = ["--clock", "12.5", "--sample", "cmd=next", "--save-recipe", str(tmp_path / "r.toml")]
    assert CliRunner().invoke(main, ["convert", str(src), str(tmp_path / "out.rollouts"), *options]).exit_code == 0
    for store in (rs.open(tmp_path / "out.rollouts"), convert(recipe=tmp_path / "r.toml")):
        steps = store[0]["time"][:]
        assert store.attrs["fps"] == 12.5 and np.allclose(steps, times[JOINTS][0] + np.arange(24) / 12.5, 0, 1e-6)
        assert numbers_in(store[0]["wrist/value"][:]).tolist() == [latest(times["camera"], step) for step in steps]
        assert (store[0]["age/cmd"][:] <= 1e-3).all()
    assert verified(src).exit_code == 0


@pytest.mark.parametrize("how", ["next", "nearest", "linear"])
def test_other_ways_to_sample(src, how):
    times = write(src / "a.h5", usual_times())
    episode, own = converted(src, sample={"cmd": how})[0], times[COMMANDS]
    wanted = {
        "next": [min(row for row, time in enumerate(own) if time >= step - 1e-3) for step in episode["time"][:]],
        "nearest": [np.abs(own - step).argmin() for step in episode["time"][:]],
        "linear": np.interp(episode["time"][:], own, np.arange(len(own))),
    }
    assert np.allclose(episode["cmd/value"][:, 0] - COMMANDS, wanted[how], 0, 1e-4)
    assert (episode["age/arm"][:] > -1.1e-3).all()


def test_a_column_that_is_sampled_by_itself_has_its_own_age(src):
    log = ticks(15, 3, EPOCH + 0.02)
    write(src / "a.h5", usual_times(), log=(log, {"seen": log - EPOCH, "sent": log - EPOCH}))
    episode = converted(src, sample={"log/sent": "next"})[0]
    now = episode["time"][:] - EPOCH
    assert (episode["log/sent"][:] > episode["log/seen"][:]).any()
    assert np.allclose(episode["age/log"][:], now - episode["log/seen"][:], 0, 1e-5)
    assert np.allclose(episode["age/log/sent"][:], now - episode["log/sent"][:], 0, 1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"clock": "wrst"}, "wrist"),
        ({"clock": 0}, "steps a second"),
        ({"clock": 1e12}, "limit"),
        ({"sample": {"cdm": "next"}}, "cdm"),
        ({"sample": {"cmd": "cubic"}}, "nearest"),
        ({"sample": {"wrist": "linear"}, "clock": 10}, "cannot interpolate"),
    ],
)
def test_wrong_options(src, options, words):
    write(src / "a.h5", usual_times())
    refusal(src, words, **options)


def test_a_clock_needs_times(src, convert):
    np.savez(src / "a.npz", action=np.ones((9, 2)))
    refusal(src, "need times", clock=10)
    np.savez(src / "a.npz", action=numbered(0, range(100), 2), time=np.arange(100) / 50)
    assert convert(clock=10)[0]["action"][:, 0].tolist() == list(range(0, 100, 5))


@pytest.mark.parametrize("stream", ["camera", JOINTS])
def test_a_stall_cuts_the_episode(src, convert, stream):
    times = usual_times(4)
    is_before, is_after = times[stream] < EPOCH + 1.5, times[stream] > EPOCH + 2.2
    times[stream] = times[stream][is_before | is_after]
    write(src / "a.h5", times)
    first, second = store = converted(src)
    for episode, own in ((first, times[stream][: is_before.sum()]), (second, times[stream][is_before.sum() :])):
        start, stop = max(own[0], times[JOINTS][0]), min(own[-1], times[COMMANDS][-1])
        assert episode["time"][:].tolist() == [time for time in times["camera"] if start - 1e-3 <= time <= stop + 1e-3]
        assert (episode["arm/value"][:, 0] - JOINTS).tolist() == [latest(times[JOINTS], t) for t in episode["time"][:]]
        assert max(map(len, episode["all/arm/value"][:])) <= 21
    assert store.episodes["source"].to_pylist() == ["a.h5#0", "a.h5#1"] and verified(src).exit_code == 0
    assert any(line.startswith(NAMES[stream]) and "1 stall" in line for line in convert(dry_run=True).streams)
    if stream == JOINTS:
        assert len(convert("whole", boundaries="file")) == 1
        assert len(convert("held", sample={"arm": "hold"})) == len(convert("dropped", drop="arm")) == 1


def test_events_hold_their_value_and_may_be_absent(src):
    runs, grips = [usual_times(2, EPOCH + 60 * number) for number in range(3)], np.array([0.515, 0.525, 1.4])
    write(src / "0.h5", runs[0], grip=(EPOCH + grips, {"width": [8, 2, 5], "why": ["a", "b", "c"]}))
    write(src / "1.h5", runs[1], grip=(np.array([EPOCH + 61.0]), {"width": [3], "why": ["d"]}))
    write(src / "2.h5", runs[2])
    store = converted(src)
    assert_on_one_clock(store, runs)
    rows = [latest(EPOCH + grips, step) for step in store[0]["time"][:]]
    assert np.array_equal(store[0]["grip/width"][:], np.array([8, 2, 5, np.nan])[rows], equal_nan=True)
    assert list(store[0]["grip/why"][:]) == [["a", "b", "c", ""][row] for row in rows]
    assert np.concatenate(store[0]["all/grip/width"][:]).tolist() == [8, 2, 5]
    assert np.array_equal(store[1]["grip/width"][:] == 3, store[1]["time"][:] >= EPOCH + 60.999)
    assert np.isnan(store[2]["grip/width"][:]).all() and np.isnan(store[2]["age/grip"][:]).all()
    assert verified(src).exit_code == 0


@pytest.mark.parametrize("counts", [(3, 0, 1), (0, 2, 3), (1, 3, 20), (0, 0, 2)])
def test_a_log_of_events_may_be_short_or_empty(src, counts):
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(3)]
    for number, (times, count) in enumerate(zip(runs, counts, strict=True)):
        write(src / f"{number}.h5", times)
        pressed = times["camera"][5] + np.sort(np.random.default_rng(0).random(count)) * 1.5
        write_log(src / f"{number}_keys.csv", {"t": pressed, "key": 7 + np.arange(count)})
    assert_on_one_clock(store := converted(src), runs)
    assert [np.nan_to_num(episode["key"][-1]) for episode in store] == [count and 6 + count for count in counts]


def test_a_stream_that_seldom_runs_does_not_take_the_recording_with_it(src, convert):
    times = write(src / "a.h5", usual_times(6), plan=(ticks(20, 0.8, EPOCH + 2), {"share": np.arange(16.0)}))
    refusal(src, "only 0.8 of 6.0 s", "--sample plan=hold", "--sample plan=latest")
    assert_on_one_clock(convert("all", sample={"plan": "hold"}), [times])
    assert convert("part", sample={"plan": "latest"}).num_steps == 23


def test_a_stream_that_never_changes_is_a_value(src):
    for number in range(2):
        times = usual_times(2, EPOCH + 60 * number)
        lens = times["camera"] + 0.001, {"k": np.tile([1.0, number], (len(times["camera"]), 1))}
        write(src / f"{number}.h5", times, lens=lens, label=(times["camera"][-1:] + 5, {"success": [bool(number)]}))
    store = converted(src)
    assert not any("lens" in name or "label" in name for name in store.schema)
    assert [(own.meta["lens/k"].tolist(), own.meta["label/success"]) for own in store] == [
        ([1, 0], False),
        ([1, 1], True),
    ]
    assert verified(src).exit_code == 0


def test_a_regular_stream_may_not_be_absent(src):
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(3)]
    del runs[1][COMMANDS]
    for number, times in enumerate(runs):
        write(src / f"{number}.h5", times)
    refusal(src, "1.h5", "lacks the stream 'cmd'", "--drop cmd ")
    assert_on_one_clock(converted(src, drop="cmd"), [{k: v for k, v in own.items() if k != COMMANDS} for own in runs])


def agreeing(start):
    return {"camera": ticks(30, 2, start), JOINTS: ticks(30, 2, start + 0.004)}


def test_streams_that_agree_are_paired_row_by_row(src):
    write(src / "a.h5", agreeing(EPOCH))
    store = converted(src)
    assert sorted(store.schema) == ["arm/t", "arm/value", "wrist/t", "wrist/value"]
    assert (store[0]["arm/value"][:, 0] - JOINTS).tolist() == list(range(60))


def test_one_episode_in_many_may_disagree(src):
    runs = [agreeing(EPOCH + 60 * number) for number in range(20)]
    runs[1]["camera"] = np.delete(runs[1]["camera"], [20, 21, 22])
    for number, times in enumerate(runs):
        write(src / f"{number}.h5", times)
    store = converted(src)
    assert_on_one_clock(store[1:2], runs[1:2])
    assert np.array_equal(store[0]["time"][:], runs[0]["camera"]) and verified(src).exit_code == 0


@pytest.mark.parametrize("trim", [False, True, "start"])
@pytest.mark.parametrize("joints", [ticks(30, 2, EPOCH + 0.51), ticks(36, 2, EPOCH), ticks(200, 2, EPOCH)])
def test_rows_whose_times_disagree_are_never_paired_by_order(src, joints, trim):
    times = write(src / "a.h5", {"camera": ticks(30, 2, EPOCH), JOINTS: joints})
    assert_on_one_clock(converted(src, trim=trim), [times])


@pytest.mark.parametrize("trim", [False, True])
def test_clocks_that_do_not_overlap(src, trim):
    write(src / "a.h5", {"camera": ticks(30, 2, EPOCH), JOINTS: ticks(30, 2, 500)})
    refusal(src, "do not overlap", "'arm' from 500.000", trim=trim)


def test_a_clock_that_jumps_back(src):
    times = write(src / "0.h5", usual_times())
    bad = usual_times(2, EPOCH + 60)
    bad[JOINTS][300:] -= 0.8
    write(src / "1.h5", bad)
    refusal(src, "1.h5", "'arm' jumps back by 0.795 s at sample 300", "--on-error skip")
    with pytest.warns(rs.RolloutStoreWarning, match="jumps back"):
        assert_on_one_clock(converted(src, on_error="skip"), [times])


def test_samples_with_one_time_or_out_of_order(src):
    times = usual_times()
    times[JOINTS] = np.repeat(times[JOINTS][::2], 2)
    times[COMMANDS][[5, 6]] = times[COMMANDS][[6, 5]]
    write(src / "a.h5", times)
    episode = converted(src)[0]
    assert (episode["arm/value"][:, 0] - JOINTS).tolist() == [latest(times[JOINTS], t) for t in episode["time"][:]]
    rows = [latest(np.sort(times[COMMANDS]), step) for step in episode["time"][:]]
    assert np.array_equal(episode["cmd/value"][:, 0] - COMMANDS, np.argsort(times[COMMANDS])[rows])


def test_rows_without_times_are_refused(src):
    write(src / "a.h5", usual_times())
    with h5py.File(src / "a.h5", "a") as file:
        file["force"] = np.ones((1000, 6))
    refusal(src, "no times go with the 1,000 rows of 'force'", trim=True)
    assert "force" not in converted(src, drop="force").schema


def write_three_marked_episodes(src, mark, actions):
    camera, log = ticks(30, 3, EPOCH + 0.01), ticks(10, 3, EPOCH)
    marks = {"done": np.arange(30) % 10 == 9, "episode": np.arange(30) // 10}
    write_video(src / "cam.mp4", range(90))
    write_log(src / "cam_times.csv", {"t": camera})
    write_log(src / "log.csv", {"t": log, "action": actions, mark: marks[mark]})


@pytest.mark.parametrize("mark", ["done", "episode"])
def test_a_log_may_cut_episodes(src, mark):
    write_three_marked_episodes(src, mark, np.arange(30.0))
    store = converted(src)
    assert [sorted(set(own["action"][:] // 10)) for own in store] == [[0], [1], [2]] and store.num_steps == 87
    assert mark != "done" or all(np.flatnonzero(own["done"][:]).tolist() == [len(own) - 1] for own in store)
    assert np.concatenate([numbers_in(own["obs"][:]) for own in store]).tolist() == list(range(87))


def video_beside_a_log(src, frames, log, rate=30):
    write_video(src / "cam.mp4", frames, rate)
    write_log(src / "log.csv", {"timestamp": log, "action": numbered(COMMANDS, log)})
    return {"camera": np.array(frames) / rate, COMMANDS: log}


@pytest.mark.parametrize(
    ("shown", "log"),
    [
        (np.delete(np.arange(60), range(10, 15)), ticks(30, 2)),
        (np.delete(np.arange(65), range(10, 15)), ticks(30, 2)),
        (range(60), ticks(100, 1.8, 0.123)),
        (range(61), ticks(30, 2)),
        (range(59), ticks(30, 2)),
        (range(60), ticks(25, 2)),
    ],
)
def test_a_video_has_its_own_times(src, shown, log):
    times = video_beside_a_log(src, shown, log)
    store = converted(src)
    assert_on_one_clock(store, [times])
    assert store.attrs["fps"] == 30 and verified(src).exit_code == 0


@pytest.mark.parametrize(
    ("per_second", "start"), [(1e3, 0), (1e3, 1.2e6), (1e6, 1500), (1e9, 1500), (1e9, 1.5e6), (1e6, 0)]
)
def test_whole_times_since_a_machine_started(src, per_second, start):
    """Some of these are as large as times since 1970 in another unit."""
    times = {"camera": ticks(25, 2, start), JOINTS: ticks(200 if start else 1000, 2, start)}
    write_video(src / "cam.mp4", range(50), 25)
    write_log(
        src / "log.csv", {"time": np.rint(times[JOINTS] * per_second).astype(int), "q": numbered(JOINTS, times[JOINTS])}
    )
    if start:
        write_log(src / "cam.csv", {"time": np.rint(times["camera"] * per_second).astype(int)})
    assert_on_one_clock(converted(src), [times])


def test_a_video_with_a_frame_for_each_row_may_play_at_any_rate(src):
    video_beside_a_log(src, range(60), ticks(10, 6))
    episode = converted(src)[0]
    assert np.array_equal(numbers_in(episode["obs"][:]), episode["action"][:] - COMMANDS) and len(episode) == 60


def test_trim_pairs_such_a_video_by_order(src):
    video_beside_a_log(src, range(56), ticks(15, 4, EPOCH), 60)
    episode = converted(src, trim=True)[0]
    assert np.array_equal(numbers_in(episode["obs"][:]), episode["action"][:] - COMMANDS) and len(episode) == 56


def test_a_log_without_times_goes_with_the_video_that_has_its_count(src):
    write_video(src / "wrist.mp4", range(60))
    write_video(src / "top.mp4", range(30), 15)
    np.savez(src / "log.npz", action=numbered(COMMANDS, range(60), 2))
    assert_on_one_clock(converted(src), [{"camera": ticks(30, 2), "top": ticks(15, 2), COMMANDS: ticks(30, 2)}])


def test_a_video_that_plays_faster_than_it_was_recorded(src):
    video_beside_a_log(src, range(60), ticks(100, 6))
    refusal(src, "the rate that it plays at", trim=True)


def test_a_video_whose_start_is_unknown(src):
    times = video_beside_a_log(src, range(60), ticks(100, 2, EPOCH))
    refusal(src, "do not overlap", "--trim")
    assert_on_one_clock(converted(src, trim=True), [times | {"camera": times["camera"] + EPOCH}])


def test_whole_actions_are_no_frame_numbers(src):
    write_video(src / "cam.mp4", range(60))
    write_log(src / "log.csv", {"t": ticks(25, 2), "action": np.arange(50) % 7})
    episode = converted(src, trim=True)[0]
    assert episode["action"][:].tolist() == [latest(ticks(25, 2), step) % 7 for step in ticks(30, 2)[:59]]


@pytest.mark.parametrize("names", [("stamps_0", "stamps_1"), ("stamps_a", "stamps_b")])
def test_equally_long_videos_find_their_times_by_name_or_not_at_all(src, names):
    times = {"camera": ticks(30, 2, EPOCH), "top": ticks(30, 2, EPOCH + 0.21), JOINTS: ticks(200, 3, EPOCH)}
    for number, key in enumerate(("camera", "top")):
        write_video(src / f"cam{number}.mp4", range(60))
        write_log(src / f"{names[number]}.csv", {"t": times[key]})
    write_log(src / "log.csv", {"t": times[JOINTS], "q": numbered(JOINTS, times[JOINTS])})
    if "stamps_a" in names:
        refusal(src, "whose times disagree")
    else:
        assert_on_one_clock(converted(src), [times])


def test_a_file_of_times_must_fit_its_video(src):
    times = usual_times()
    write_video(src / "cam.mp4", range(len(times["camera"]) - 2))
    write_log(src / "cam_times.csv", {"t": times["camera"]})
    write_log(src / "log.csv", {"t": times[JOINTS], "q": numbered(JOINTS, times[JOINTS])})
    refusal(src, "'obs' has 55 rows for 57", "--trim")
    assert_on_one_clock(converted(src, trim=True), [{"camera": times["camera"][:-2], JOINTS: times[JOINTS]}])


def test_videos_that_belong_to_the_episodes_of_one_table(src):
    logs = [ticks(10, 2 + number, 0.02) for number in range(2)]
    np.savez(
        src / "log.npz",
        time=np.concatenate(logs),
        action=np.concatenate([numbered(COMMANDS, own, 2) for own in logs]),
        episode_ends=[20, 50],
    )
    for number in range(2):
        write_video(src / f"videos/{number}.mp4", range(60 + 30 * number))
    assert_on_one_clock(
        converted(src, trim=False), [{"camera": ticks(30, 2 + n), COMMANDS: own} for n, own in enumerate(logs)]
    )


def test_video_packets_are_kept(src):
    video_beside_a_log(src, range(90), ticks(10, 3, 0.2))
    converted(src, clock="log")
    assert (
        sum(path.stat().st_size for path in src.parent.glob("out.rollouts/**/*.mp4"))
        < 1.5 * (src / "cam.mp4").stat().st_size
    )
    assert list(src.parent.glob("out.rollouts/**/*.mp4"))


def test_the_recipe_corrects_a_unit_and_names_times(src):
    camera, joints = ticks(30, 2), ticks(200, 2)
    np.savez(src / "a.npz", rgb=frames(60), rgb_clock=camera, q=numbered(JOINTS, joints, 2), q_clock=joints * 1e6)
    store = converted(src, recipe='layout = [{times = {rgb_clock = "s", q_clock = "us"}}]')
    assert_on_one_clock(store, [{"camera": camera, JOINTS: joints}])


def test_the_report(src, convert):
    times = write(src / "a.h5", usual_times())
    report, episode = convert(dry_run=True), convert()[0]
    commands, joints = len(set(episode["cmd/value"][:, 0])), sum(map(len, episode["all/arm/value"][:]))
    assert report.streams == [
        f"wrist: 30 Hz, gives the steps, {len(times['camera']) - len(episode)} of 57 samples left out",
        f"arm: 200 Hz, worst age {episode['age/arm'][:].max() * 1e3:.0f} ms, {400 - joints} of 400 samples left out",
        f"cmd: 15 Hz, worst age {episode['age/cmd'][:].max() * 1e3:.0f} ms, {30 - commands} of 30 samples left out",
    ]
    assert "Streams:\n  wrist: 30 Hz" in str(report)


def test_options_reach_the_samples_between_steps(src):
    write(src / "a.h5", usual_times(), force=(ticks(300, 3, EPOCH), {"x": np.arange(900.0), "y": np.arange(900.0)}))
    store = converted(src, rename={"arm/value": "state"}, drop="force/y", resize=(8, 40))
    assert sorted(name for name in store.schema if name.startswith("all/")) == [
        "all/force/x",
        "all/state",
        "all/time/arm",
        "all/time/force",
    ]
    assert store.schema["wrist/value"].shape == (8, 40, 3)


def test_a_later_run_adds_new_recordings_and_verify_finds_a_changed_time(src):
    runs = [write(src / "0.h5", usual_times())]
    converted(src, sample={"cmd": "latest"})
    runs.append(write(src / "1.h5", usual_times(3, EPOCH + 60)))
    assert_on_one_clock(converted(src), runs)
    assert verified(src).exit_code == 0
    with pytest.raises(rs.PathExistsError, match="`clock` was None"):
        converted(src, clock=10, sample={"cmd": "latest"})
    runs[1][COMMANDS] += 0.04
    write(src / "1.h5", runs[1])
    assert "differs" in verified(src).output


def turning(times):
    """A pose that turns about one axis at 5 radians a second, and its angle."""
    angle = 5 * (times - EPOCH)
    quaternion = np.c_[np.outer(np.sin(angle / 2), [0.6, 0, 0.8]), np.cos(angle / 2)]
    return np.c_[np.outer(angle, [0.001, 0.002, 0.003]), quaternion], angle


@pytest.mark.parametrize(
    "columns", [{"pose": slice(7)}, {"p": slice(3), "q": slice(3, 7)}, {"x": 3, "y": 4, "z": 5, "zw": 6}]
)
def test_quaternions_are_interpolated_as_rotations(src, convert, columns):
    log = ticks(7, 3, EPOCH)
    poses = turning(log)[0]
    poses[:, 3:] *= np.sign(poses[:, 6:])  # as drivers do, since q and -q are one rotation
    write(src / "a.h5", usual_times(), tool=(log, {name: poses[:, at] for name, at in columns.items()}))
    episode = converted(src, sample={"tool": "linear"})[0]
    found, wanted = np.column_stack([episode[f"tool/{name}"][:] for name in columns]), turning(episode["time"][:])[0]
    assert np.allclose(found[:, -4:] * np.sign(found[:, -1:] * wanted[:, -1:]), wanted[:, 3:], 0, 1e-5)
    assert np.allclose(found[:, :-4], wanted[:, : found.shape[1] - 4], 0, 1e-6) and verified(src).exit_code == 0
    assert any("quaternion" in line for line in convert(dry_run=True, sample={"tool": "linear"}).guesses)


@pytest.mark.parametrize(("least", "turn"), [(-np.pi, 2 * np.pi), (0, 2 * np.pi), (-180, 360), (0, 360)])
def test_angles_that_wrap_are_interpolated_the_short_way(src, least, turn):
    def wrapped(times):
        return (turning(times)[1] * turn / (2 * np.pi) - least) % turn + least

    log = ticks(15, 3, EPOCH + 0.01)
    switch = np.where(np.arange(len(log)) % 4 < 2, least + 0.02 * turn, least + 0.98 * turn)
    write(src / "a.h5", usual_times(), base=(log, {"state": np.c_[wrapped(log), switch]}))
    episode = converted(src, sample={"base": "linear"})[0]
    steps = episode["time"][:]
    assert np.allclose(episode["base/state"][:], np.c_[wrapped(steps), np.interp(steps, log, switch)], 0, 1e-3)


@pytest.mark.parametrize("mark", ["done", "episode"])
def test_flags_and_ids_are_not_interpolated(src, mark):
    write_three_marked_episodes(src, mark, np.arange(30.0) / 4)
    assert [len(episode) for episode in converted(src, sample={"log": "linear"})] == [30, 30, 27]


def test_the_next_sample_of_a_fast_stream_is_not_in_the_past(src):
    write(src / "a.h5", {"camera": ticks(25, 2, EPOCH), COMMANDS: ticks(2000, 2, EPOCH)})
    assert np.allclose(converted(src, sample={"cmd": "next"})[0]["age/cmd"][:], 0, 0, 1e-5)


def test_the_next_sample_of_the_last_step_is_never_the_first(src):
    """The last step comes a millisecond after the last command, and rounding decides whether that is too late."""
    write(src / "a.h5", {JOINTS: ticks(200, 2), COMMANDS: np.append(np.arange(34) / 20, 1.699)})
    assert converted(src, clock=10, sample={"cmd": "next"})[0]["cmd/value"][-1][0] == COMMANDS + 34


@pytest.mark.parametrize("beside", [{}, {"exposure": np.arange(60.0)}])
def test_the_report_counts_frames_between_steps(src, convert, beside):
    times = {JOINTS: ticks(200, 2, EPOCH), COMMANDS: ticks(10, 2, EPOCH)}
    write(src / "a.h5", times, wrist=(ticks(30, 2, EPOCH), {"image": frames(60), **beside}))
    report = convert(dry_run=True, clock="cmd")
    assert any(line.startswith("wrist") and "40 of 60 samples left out" in line for line in report.streams)
    assert report.left_out == ["the samples of 'wrist/image' between two steps: a step gets only one"]
    assert any("'arm/value' between" in line for line in convert(dry_run=True, clock="cmd", drop="all").left_out)


def test_sample_and_clock_take_the_name_that_rename_gives(src, convert):
    write(src / "a.h5", usual_times())
    assert (convert("next", rename={"cmd": "teleop"}, sample={"teleop": "next"})[0]["age/cmd"][:] <= 1e-3).all()
    assert convert("slow", rename={"cmd": "teleop"}, clock="teleop").attrs["fps"] == 15


def test_episodes_of_different_rates_get_no_common_fps(src, convert):
    write(src / "0.h5", usual_times())
    store = converted(src)
    write(src / "1.h5", usual_times(2, EPOCH + 60) | {"camera": ticks(60, 2, EPOCH + 60)})
    assert "fps" not in convert("both").attrs and "30 to 60 steps a second" in convert(dry_run=True).left_out[-1]
    assert convert("even", clock=30).attrs["fps"] == 30
    with pytest.raises(rs.SourceError, match="the store's `fps` is 30"):
        converted(src)
    store.set_attrs(fps=None)
    assert len(converted(src)) == 2


def test_wide_rows_are_interpolated(src):
    log = ticks(15, 3, EPOCH)
    write(src / "a.h5", usual_times(), scan=(log, {"ranges": np.outer(log - EPOCH, np.ones(360))}))
    episode = converted(src, sample={"scan": "linear"})[0]
    assert np.allclose(episode["scan/ranges"][:], episode["time"][:][:, None] - EPOCH, 0, 1e-5)
