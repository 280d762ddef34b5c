"""Each option, from Python and from the command line."""

import numpy as np
import pytest
from click.testing import CliRunner
from conversion.sources import assert_holds, convert, joined, make_episodes, refusal, save_npzs, with_flag
from PIL import Image

import rolloutstore as rs
from rolloutstore.cli.main import main

EPISODES = make_episodes()
FRAMES = np.random.default_rng(0).integers(0, 256, (6, 20, 30, 3), "u1")


def cli(*arguments):
    return CliRunner().invoke(main, ["convert", *map(str, arguments)])


def test_rename_drop_and_dtypes_take_either_name(src):
    save_npzs(src, [{"observations": e["obs"], "actions": e["action"], "infos/a": e["reward"]} for e in EPISODES])
    for name in ("obs", "observations"):
        store = convert(src, rename={"actions": "u"}, drop="infos", dtypes={name: np.float16})
        assert list(store.schema) == ["obs", "u"]
        assert_holds(store, [{"obs": e["obs"].astype("f2"), "u": e["action"]} for e in EPISODES])
    assert list(convert(src, rename={"obs": "x"}, drop=["action"]).schema) == ["x", "infos/a"]


def test_a_renamed_flag_cuts_and_a_dropped_one_still_does(src):
    np.savez(src / "a.npz", **joined(with_flag(EPISODES, "fin")))
    refusal(src, "--boundaries fin")
    assert_holds(convert(src, rename={"fin": "done"}), with_flag(EPISODES))
    np.savez(src / "a.npz", **joined(with_flag(EPISODES)))
    assert_holds(convert(src, drop="done"), EPISODES)


@pytest.mark.parametrize(("value", "dtype"), [(1e5, "float16"), (256, "uint8"), (0.5, "int32")])
def test_a_cast_that_does_not_fit_is_an_error(src, tmp_path, value, dtype):
    np.savez(src / "a.npz", obs=np.array([[1.0], [value]]), reward=np.zeros(2))
    refusal(src, "a.npz", "obs", dtype, error=rs.CastError, dtypes={"obs": dtype}, dst=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_boundaries(src):
    extra = {
        "level": np.repeat([5, 2, 5], [9, 14, 11]),
        "cuts": np.array([9, 23]),
        "reset": np.isin(range(34), (9, 23)),
    }
    np.savez(src / "a.npz", **joined(EPISODES), **extra, done=np.arange(34) == 3)
    for name in extra:
        assert_holds(convert(src, boundaries=name), EPISODES)
    lengths = {"file": [34], 15: [15, 15, 4], ("cuts", "done"): [4, 5, 14, 11]}
    assert {how: [*map(len, convert(src, boundaries=how))] for how in lengths} == lengths
    refusal(src, "Did you mean 'level'", boundaries="levels")


@pytest.mark.parametrize(("name", "rows"), [("obs", 13), ("obs", 17), ("action", 16), ("reward", 12), ("speed", 11)])
def test_lengths_that_disagree_are_refused_until_trimmed(src, name, rows):
    episodes = [{**episode, "speed": episode["reward"] * 2} for episode in with_flag(EPISODES)]
    episodes[1][name] = np.resize(episodes[1][name], (rows, *episodes[1][name].shape[1:]))
    message = refusal(save_npzs(src, episodes), "episode_1.npz", "lengths disagree", name, str(rows), "trim")
    assert "episode_0" not in message
    episodes[1] = {key: array[: min(rows, 14)] for key, array in episodes[1].items()}
    assert_holds(convert(src, trim=True), episodes)


def test_an_array_of_nearly_the_steps_is_refused_until_called_per_episode(src):
    np.savez(src / "a.npz", **EPISODES[0], pose=np.arange(7))
    refusal(src, "pose", "per_episode")
    assert convert(src, per_episode="pose")[0].meta["pose"].tolist() == list(range(7))


def test_resize_and_gray_match_pillow(src):
    np.savez(src / "a.npz", obs=FRAMES, chw=FRAMES.transpose(0, 3, 1, 2), pose=np.ones((6, 9, 2)))
    images = list(map(Image.fromarray, FRAMES))
    small = np.stack([image.resize((12, 8), Image.Resampling.BILINEAR) for image in images])
    truth = {"obs": small, "chw": small.transpose(0, 3, 1, 2), "pose": np.ones((6, 9, 2))}
    assert_holds(convert(src, resize=(8, 12)), [truth])
    gray = np.stack([image.convert("L") for image in images])
    assert_holds(convert(src, gray=True), [{"obs": gray, "chw": gray}])


def test_a_shape_that_changes_is_refused_until_resized(src):
    save_npzs(src, [{"obs": FRAMES[:, :16]}, {"obs": FRAMES}, {"obs": FRAMES}])
    assert "episode_1" not in refusal(src, "episode_0.npz", "shape changes", "(6, 16, 30, 3)", "resize")
    assert convert(src, resize=10).schema["obs"].shape == (10, 10, 3)


def test_frames_of_another_dtype_are_not_widened(src):
    refusal(save_npzs(src, [{"obs": FRAMES}, {"obs": FRAMES / 255}]), "episode_1.npz", "float64", "dtypes")


def test_min_length(src):
    assert_holds(convert(save_npzs(src, EPISODES), min_length=10), EPISODES[1:])
    refusal(src, "14", error=rs.ArgumentError, min_length=15)


def test_codecs_keep_the_data(src):
    frames = np.repeat(FRAMES[:1], 50, axis=0)
    stores = [convert(save_npzs(src, [{"obs": frames}]), codec=codec) for codec in ("raw", "lz4", "zstd")]
    sizes = [sum(path.stat().st_size for path in store.path.rglob("*") if path.is_file()) for store in stores]
    assert sizes[0] > 4 * max(sizes[1:])
    for store in stores:
        assert_holds(store, [{"obs": frames}])


@pytest.mark.parametrize(
    "options",
    [
        {"codec": "zip"},
        {"on_error": "ignore"},
        {"workers": 0},
        {"dtypes": {"obs": "text"}},
        {"resize": (1, 2, 3)},
        {"resize": 8},
        {"rename": {"obs": "action"}},
        {"executor": "threads"},
    ],
)
def test_impossible_options_are_named(src, options):
    refusal(save_npzs(src, EPISODES), *options, error=rs.ArgumentError, **options)


def test_an_unknown_name_suggests_the_nearest(src):
    refusal(save_npzs(src, EPISODES), "Did you mean 'reward'", error=rs.UnknownColumnError, drop="rewrd")


def test_a_dry_run_writes_nothing_and_estimates_well(src, tmp_path):
    frames = np.random.default_rng(0).integers(0, 2, (4, 40, 64, 64), "u1") * (np.arange(64) < 20)
    save_npzs(src, [{"observations": video.astype("u1")} for video in frames])
    report = convert(src, tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()
    assert (report.episodes, report.steps, report.columns) == (4, 160, {"obs": "uint8[64, 64]"})
    assert "'observations' is stored as 'obs'" in str(report)
    size = sum(path.stat().st_size for path in convert(src).path.rglob("*") if path.is_file())
    assert report.estimated_bytes == pytest.approx(size, rel=0.2)


def test_the_command_takes_the_options_and_sums_up(src, tmp_path):
    np.savez(src / "a.npz", pixels=FRAMES, rewards=np.arange(6.0), junk=np.ones(6), fin=np.arange(6) == 3)
    options = "--rename pixels=obs --drop junk --dtypes reward=float16 --boundaries fin --resize 4x6 --gray"
    options += " --min-length 3 --codec zstd --on-error skip --workers 1 --trim"
    assert "Estimated size" in cli(src, tmp_path / "out", "--dry-run", *options.split()).output
    result = cli(src, tmp_path / "out", *options.split())
    assert result.exit_code == 0 and "1 episode, 4 steps: " in result.output
    store = rs.open(tmp_path / "out")
    assert_holds(store, [{"reward": np.arange(4, dtype="f2")}])
    assert store.schema["obs"].shape == (4, 6) and "junk" not in store.schema
    assert "rolloutstore convert" in cli("--help").output.partition("Examples")[2]


def test_names_cannot_drive_the_terminal(src, tmp_path):
    np.savez(src / "a.npz", obs=np.ones((3, 2)), **{"\x1b[2Jx": np.ones(3)})
    (src / "\x1b[31m.npz").write_bytes(b"")
    for extra in ([], ["--on-error", "skip"]):
        result = cli(src, tmp_path / "out", *extra)
        assert result.exit_code == (not extra) and "\\x1b[31m.npz" in result.output and "\x1b" not in result.output


@pytest.mark.filterwarnings("always")
def test_a_quiet_warning_keeps_its_lines(src, tmp_path):
    (save_npzs(src, EPISODES) / "episode_9.npz").write_bytes(b"")
    output = cli(src, tmp_path / "out", "--quiet", "--on-error", "skip").output
    assert output.startswith("Warning: The conversion skipped:\n") and "\\n" not in output


def test_options_take_the_names_that_rename_gives(src):
    np.savez(src / "a.npz", top=FRAMES, g=np.arange(6.0), action=np.ones(6), **{"camera/left": FRAMES})
    options = {"bgr": ["cam", "top"], "per_episode": "goal", "resize": {"top": 8, "cam": (20, 30)}}
    episode = convert(src, rename={"camera": "cam", "g": "goal"}, **options)[0]
    assert np.array_equal(episode["cam/left"][:], FRAMES[..., ::-1]) and episode.meta["goal"].shape == (6,)


def test_a_dropped_column_makes_room_for_a_renamed_one(src):
    save_npzs(src, [{**episode, "shaped": episode["reward"] + 1} for episode in EPISODES])
    store = convert(src, drop="reward", rename={"shaped": "reward"})
    assert_holds(store, [{"reward": episode["reward"] + 1} for episode in EPISODES])


@pytest.mark.parametrize("options", [{"resize": {"obs": 8}}, {"resize": 8, "rename": {"observations/seg": "obs/x"}}])
def test_labels_are_never_blended(src, options):
    labels = np.where(FRAMES[..., 0] > 128, 1, 9).astype("u1")
    group = {"seg": labels, "rgb": FRAMES, "joints": np.ones((6, 3))}
    np.savez(src / "a.npz", action=np.ones(6), **{f"observations/{name}": rows for name, rows in group.items()})
    episode = convert(src, **options)[0]
    resized = episode["obs/x" if "rename" in options else "obs/seg"][:]
    assert resized.shape == (6, 8, 8) and set(resized.ravel()) == {1, 9} and episode["obs/rgb"].shape == (6, 8, 8, 3)


@pytest.mark.parametrize("options", [{"dtypes": {"*": "float16"}}, {"per_episode": "*"}, {"rename": {"*": "x"}}])
def test_a_star_is_refused_where_it_would_do_nothing(src, options):
    refusal(save_npzs(src, EPISODES), "does not fit the source", error=rs.UnknownColumnError, **options)


def test_gray_leaves_optical_flow_alone(src):
    np.savez(src / "a.npz", obs=FRAMES, flow=FRAMES[..., :2] / 255, action=np.ones(6))
    episode = convert(src, gray=True)[0]
    assert episode["obs"].shape == (6, 20, 30) and np.array_equal(episode["flow"][:], FRAMES[..., :2] / 255)
