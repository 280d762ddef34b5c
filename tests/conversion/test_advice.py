"""Each way out that a refusal offers is tried as it is printed, and must give what the refusal says."""

import pickle
import re
import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from conversion.sources import joined, make_episodes, pictures, refusal, save_csv, save_frames, save_npzs, walk

import rolloutstore as rs
from rolloutstore.cli.main import main

RNG = np.random.default_rng(0)
LENGTHS = [21, 34, 27]
WALKS = np.concatenate([walk(steps, 4, steps) for steps in LENGTHS])
IS_LAST = np.isin(np.arange(82), np.cumsum(LENGTHS) - 1)
_OPTION = re.compile(r"--[a-z-]+(?: '(?:[^']|'\"'\"')*'| (?!\()[^ ]+(?= \())?")
CASES = {}


def case(*ways):
    """Each way has the episodes' lengths that the option in its place must give."""
    return lambda write: CASES.setdefault(write.__name__, (write, ways))


def npz(src, **arrays):
    np.savez(src / "a.npz", **arrays)


@case(LENGTHS, [82])
def jumps_without_a_mark(src):
    npz(src, pose=WALKS)


@case(LENGTHS, [82])
def a_flag_without_other_evidence(src):
    npz(src, noise=RNG.random((82, 3)), fin=IS_LAST)


@case(LENGTHS, [22, 34, 26])
def a_flag_on_first_rows(src):
    npz(src, obs=WALKS, action=WALKS, done=np.roll(IS_LAST, 1) & (np.arange(82) > 0))


@case([3] * 40, [40] * 3, [40])
def two_axes_that_may_be_time(src):
    npz(src, obs=RNG.random((40, 3, 4)), action=RNG.random((40, 3, 2)), reward=RNG.random((40, 3)))


@case([50], [50] * 4, [4])
def time_may_be_the_last_axis(src):
    npz(src, pose=walk(50, 4, 0).T)


@case([10, 10], [20])
def agents_in_turn(src):
    npz(src, obs=RNG.random((20, 4)), agent_id=np.arange(20) % 2)


@case([4, 4], [2, 2, 2, 2])
def ids_that_come_back(src):
    npz(src, obs=RNG.random((8, 4)), episode=np.arange(8) // 2 % 2)


@case([21, 34, 27], [21, 34, 27, 20])
def a_tail_of_nan(src):
    blank = np.full((20, 4), np.nan)
    npz(src, obs=np.vstack([WALKS, blank]), action=np.vstack([WALKS, blank]), done=np.append(IS_LAST, [False] * 20))


@case([20], [20, 20])
def two_logs_of_one_length(src):
    for name in ("ann", "bob"):
        save_csv(src / f"{name}.csv", {"x": RNG.random(20), "y": RNG.random(20)})


@case([12], [12], [14])
def frames_that_are_missing(src):
    np.save(src / "actions.npy", RNG.random((14, 2)))
    save_frames(src / "rgb", pictures(RNG, 12))


@case([9, 12, 11], [9, 12, 11], [9, 14, 11], [9, 11])
def one_short_column(src):
    episodes = make_episodes()
    episodes[1]["reward"] = episodes[1]["reward"][:12]
    save_npzs(src, episodes)


@case([9])
def frames_that_change_their_size(src):
    (src / "a.pkl").write_bytes(
        pickle.dumps(make_episodes()[0] | {"touch": [np.ones((16, 16 + n // 8), np.uint8) for n in range(9)]})
    )


@case([9], [9], [9], [9])
def an_array_that_may_be_a_value(src):
    npz(src, **make_episodes()[0], limits=np.ones(11))


@case([34], [34])
def tuples_with_two_numbers(src):
    flat = joined(make_episodes())
    steps = zip(flat["obs"], flat["action"], flat["reward"], flat["reward"] * 2, strict=True)
    (src / "a.pkl").write_bytes(pickle.dumps(list(steps)))


@case([2], [2])
def a_comma_in_a_number(src):
    (src / "a.csv").write_text('action,reward\n1,"1,250"\n2,3\n')


@case([2], [2])
def numbers_in_parentheses(src):
    (src / "a.csv").write_text("action,cost\n1,(0.5)\n2,(1.5)\n")


@case([9, 14, 11])
def files_that_no_converter_reads(src):
    save_npzs(src, make_episodes())
    for number in range(3):
        (src / f"episode_{number}.bin").write_bytes(bytes(range(200)))


@case([30, 30], [60])
def interleaved_rows_without_a_header(src):
    walks = [walk(30, 2, seed) for seed in (1, 2)]
    np.savetxt(src / "a.txt", [(who, *walks[who][t]) for t in range(30) for who in (0, 1)])


@case([9] * 12, [12] * 9, [12])
def grey_clips_with_time_first(src):
    scenes = RNG.integers(0, 200, (9, 16, 16), np.uint8)
    np.save(src / "a.npy", np.stack([scenes + t for t in range(12)]))


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_gives_what_it_says(src, tmp_path, name):
    write, ways = CASES[name]
    write(src)
    message = refusal(src).partition("To read it with a function")[0]
    options = _OPTION.findall(message)
    assert len(options) == len(ways), message
    for number, (option, lengths) in enumerate(zip(options, ways, strict=True)):
        out = tmp_path / f"out{number}"
        result = CliRunner().invoke(main, ["convert", str(src), str(out), "--workers", "1", *shlex.split(option)])
        assert result.exit_code == 0, (option, result.output)
        assert [len(episode) for episode in rs.open(out)] == lengths, option
