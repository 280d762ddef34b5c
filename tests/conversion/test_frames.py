"""Image files and GIFs, and how they find their rows."""

import json
import struct
import sys
import zlib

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
    save_csv,
    save_frames,
    save_gif,
    save_pickle,
)
from PIL import Image

import rolloutstore as rs
from rolloutstore.media.encoded import library

RNG = np.random.default_rng(1)
NUMBERS = (1, 2, 10)
FILMED = [{"obs": pictures(RNG, len(e["reward"])), "reward": e["reward"]} for e in make_episodes()]


def png(pixels, colour_type):
    """Pillow cannot write 16-bit colour. Each row uses the Sub filter, so that the pixel size matters."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width = pixels.shape[:2]
    raw = pixels.astype(">u2").view("u1").reshape(height, width, -1)
    rows = np.diff(raw, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    body = zlib.compress(b"".join(b"\1" + row.tobytes() for row in rows))
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 2), (6, 7, 3), (6, 7, 4)])
def test_eight_and_sixteen_bit_pngs(src, shape):
    deep = np.random.default_rng(0).integers(0, 65536, (3, *shape), "u2")
    for index, frame in enumerate(deep):
        made(src / f"deep/{index}.png").write_bytes(png(frame, {(): 0, (2,): 4, (3,): 2, (4,): 6}[shape[2:]]))
    assert_holds(convert(src / "deep"), [{"obs": deep}])
    assert_holds(convert(save_frames(src / "plain", deep.astype("u1"))), [{"obs": deep.astype("u1")}])


def test_palette_frames_become_their_colours(src):
    palette, indices = np.array([[255, 0, 0], [0, 9, 200]], "u1"), pictures(RNG, 3, (5, 5)) % 2
    for number, frame in enumerate(indices):
        image = Image.fromarray(frame)
        image.putpalette(palette.tobytes())
        image.save(src / f"{number}.png")
    assert_holds(convert(src), [{"obs": palette[indices]}])


def test_jpeg_frames_and_the_larger_store_is_reported(src, capsys):
    save_frames(src, pictures(RNG, 4, (64, 64, 3)), "{}.JPG")
    truth = np.stack([np.asarray(Image.open(src / f"{t}.JPG")) for t in range(4)])
    assert_holds(convert(src, progress=True), [{"obs": truth}])
    assert "larger than the source" in capsys.readouterr().out


def rewards_as(path, episode):
    if path.suffix == ".csv":
        save_csv(path, {"Reward": episode["reward"]})
    elif path.suffix == ".jsonl":
        made(path).write_text("".join(json.dumps({"reward": r}) + "\n" for r in episode["reward"]))
    elif path.suffix == ".json":
        made(path).write_text(json.dumps({"seed": 3, "rewards": episode["reward"].tolist()}))
    elif path.suffix == ".npz":
        np.savez(made(path), rewards=episode["reward"])
    else:
        np.save(made(path), episode["reward"])


@pytest.mark.parametrize(
    ("frames", "data"),
    [
        ("ep_{n}/{{}}.png", "ep_{n}/rewards.npy"),
        ("ep_{n}/frames/frame_{{:04d}}.png", "ep_{n}/log.csv"),
        ("ep_{n}/agentview/{{}}.png", "ep_{n}/data/steps.jsonl"),
        ("train/{n}/{{}}.png", "train/{n}/episode.json"),
        ("ep_{n}/{{}}.png", "ep_{n}.csv"),
        ("images/ep_{n}/{{}}.png", "logs/ep_{n}.jsonl"),
        ("images/{n}/{{}}.png", "rewards/{n}.npy"),
        ("run{n}/{{}}.png", "log_{n}.npz"),
        ("ep{n}_frame{{}}.png", "rewards_{n}.npy"),
    ],
)
def test_frames_find_the_data_of_their_episode(src, frames, data):
    for n, episode in zip(NUMBERS, FILMED, strict=True):
        save_frames(src, episode["obs"], frames.format(n=n))
        rewards_as(src / data.format(n=n), episode)
    for litter in (".DS_Store", "._0.png", "Thumbs.db", "__MACOSX/ep_1/0.png", "README.md"):
        made(src / litter).write_bytes(b"\0\5")
    assert_holds(convert(src), FILMED)


def test_frames_alone_with_cameras_and_notes(src):
    for n, episode in zip(NUMBERS, FILMED, strict=True):
        save_frames(src / f"ep{n}/rgb", episode["obs"])
        save_frames(src / f"ep{n}/depth", episode["obs"][..., 0])
        (src / f"ep{n}/meta.json").write_text(json.dumps({"goal": [n, 2, 3]}))
    (src / "config.json").write_text('{"layers": [64, 64]}')
    store = convert(src)
    assert_holds(store, [{"obs/rgb": e["obs"], "obs/depth": e["obs"][..., 0]} for e in FILMED])
    assert store[2].meta["goal"].tolist() == [10, 2, 3]


def test_a_final_frame_is_kept_and_frames_beside_states_are_images(src):
    episode, frames = make_episodes()[0], pictures(RNG, 10)
    np.savez(save_frames(src, frames) / "data.npz", **episode)
    assert_holds(convert(src), [{**episode, "image": frames}])


def test_a_json_file_for_each_frame(src):
    save_frames(src, FILMED[1]["obs"])
    for t, reward in enumerate(FILMED[1]["reward"]):
        (src / f"record_{t}.json").write_text(json.dumps({"reward": reward}))
    assert_holds(convert(src), FILMED[1:2])


@pytest.mark.parametrize("written", ["{}", "C:\\Users\\me\\run\\IMG\\{}", "/home/me/run/IMG/{}", "../run/IMG/{}"])
def test_a_log_names_its_frames(src, written):
    flat = joined(FILMED)
    names = [f"shot_{number}.png" for number in np.random.default_rng(0).permutation(500)[:34]]
    for name, frame in zip(names, flat["obs"], strict=True):
        Image.fromarray(frame).save(made(src / "IMG" / name))
    log = {"episode": np.repeat(NUMBERS, LENGTHS), "path": map(written.format, names), "reward": flat["reward"]}
    save_csv(src / "log.csv", log, delimiter=";")
    assert_holds(convert(src), FILMED)
    (src / "IMG" / names[20]).unlink()
    refusal(src, "log.csv", names[20], "missing")


def test_one_log_for_many_folders_and_for_one(src):
    flat = joined(FILMED)
    for root in ("many", "one"):
        save_csv(src / root / "log.csv", {"episode": np.repeat(NUMBERS, LENGTHS), "reward": flat["reward"]})
    for n, episode in zip(NUMBERS, FILMED, strict=True):
        save_frames(src / f"many/episode_{n:03d}", episode["obs"])
    save_frames(src / "one/frames", flat["obs"])
    assert_holds(convert(src / "many"), FILMED)
    assert_holds(convert(src / "one"), FILMED)


def save_replay(src):
    counter, screens = 50, []
    for trajectory, episodes in ((3, (4, 5)), (4, (3,))):
        rows = []
        for ep in episodes:
            screens.append(pictures(RNG, 3 + ep + 2, (8, 8)))
            save_frames(src / f"screen/{ep}", screens[-1], first=counter)
            rows += [(counter + 3 + t, ep, t, 0.5) for t in range(ep + 2)]
            counter += len(screens[-1])
        np.save(made(src / f"trajectory/{trajectory}.npy"), np.array(rows, "i8,i8,i8,f4").astype(RECORD))
    return screens


RECORD = np.dtype([("fr", "i8"), ("ep", "i8"), ("a", "i8"), ("tde", "f4")])


def test_records_find_their_screens_and_keep_the_history(src):
    screens = save_replay(src)
    save_frames(src / "screen/6", screens[0][:2])
    store = convert_listing(src, "2 files of screen/")
    assert_holds(store, [{"obs": frames[3:], "action": np.arange(len(frames) - 3)} for frames in screens])
    assert all(np.array_equal(e.history("obs"), s[:3]) for e, s in zip(store, screens, strict=True))
    assert "priority" in store.schema
    assert any("2 files of screen/" in line for line in convert(src, dry_run=True).left_out)


@pytest.mark.parametrize(("lost", "words"), [(55, "frame 55"), (58, "frame 58"), (51, "frame 51"), (50, "2 frames")])
def test_a_lost_screen_is_refused(src, lost, words):
    save_replay(src)
    (src / f"screen/4/{lost}.png").unlink()
    refusal(src, words)


def save_tasks(src, videos, duration=100, folders=NUMBERS):
    truth = []
    for task, folder in zip(NUMBERS, folders, strict=True):
        states, actions = RNG.normal(size=(3, 10, 5)), RNG.normal(size=(3, 10, 2))
        save_pickle(src / f"{task}.pkl", {"demoX": states, "demoU": actions, "xml": f"<{task}>"}, 2)
        for row, condition in enumerate((0, 9, 11)):
            video = pictures(RNG, 10)[[[0, 1, 1, 1, 2, 3, 4, 4, 4, 4], [0] * 10, [0, 0, 1, 1, 2, 2, 2, 2, 3, 3]][row]]
            save_gif(videos / f"object_{folder}/cond{condition}.samp0.gif", video, duration)
            truth.append({"obs": states[row], "action": actions[row], "image": video})
    return truth


@pytest.mark.parametrize("duration", [100, 40, 1000 / 30])
def test_task_pickles_with_merged_gif_frames(src, duration):
    truth = save_tasks(src, src, duration)
    store = convert(src)
    assert_holds(store, truth)
    assert store.episodes["task"].to_pylist() == [1, 1, 1, 2, 2, 2, 10, 10, 10]
    assert store.episodes["demo"].to_pylist() == [0, 1, 2] * 3
    assert store[4].meta["xml"] == "<2>"


def test_gifs_under_another_root_pair_by_order(src):
    truth = save_tasks(src / "demos", src / "elsewhere", folders=(20, 100, 300))
    assert_holds(convert(src / "demos", frames=src / "elsewhere"), truth)
    assert_holds(convert(src), truth)


def test_a_missing_or_short_gif_is_refused(src):
    save_tasks(src, src)
    save_gif(src / "object_10/cond0.samp0.gif", pictures(RNG, 5))
    (src / "object_2/cond9.samp0.gif").unlink()
    refusal(src, "2.pkl", "3 episodes", "cond0.samp0.gif", "5 rows for 10 steps")


def test_gifs_alone_keep_their_frames_and_channels(src):
    video = pictures(RNG, 4, (8, 8))[[0, 1, 1, 1, 2, 3]]
    save_gif(src / "1.gif", video)
    assert_holds(convert(src), [{"obs": np.repeat(video[..., None], 3, axis=3)}])
    (src / "1.gif").write_bytes((src / "1.gif").read_bytes()[:-1])
    refusal(src, "1.gif", "cut off")


def test_plots_beside_episodes_are_listed_and_left(src):
    truth = make_episodes()
    for index, episode in enumerate(truth):
        np.savez(src / f"rollout_{index}.npz", **episode)
    save_frames(src / "plots", pictures(RNG, 2), "loss_{}.png")
    assert_holds(convert_listing(src, "plots"), truth)
    assert any("plots" in line for line in convert(src, dry_run=True).left_out)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "4.png").unlink(), ["frame 4 is missing", "hole"]),
        (lambda folder: (folder / "13.png").unlink(), ["13 rows for 14 steps", "trim"]),
        (lambda folder: (folder / "4.png").write_bytes(b""), ["4.png", "empty"]),
        (lambda folder: (folder / "4.png").write_bytes((folder / "4.png").read_bytes()[:90]), ["4.png", "cut off"]),
        (lambda folder: save_frames(folder, pictures(RNG, 1, (5, 5, 3)), first=4), ["4.png", "(5, 5, 3)"]),
        (lambda folder: save_frames(folder, FILMED[0]["obs"][:1], "0{}.png", 4), ["same frame number"]),
        (lambda folder: (folder / "rewards.npy").unlink(), ["lacks 'rewards'"]),
    ],
)
def test_bad_frames_are_named_and_can_be_skipped(src, damage, words):
    for n, episode in zip(NUMBERS, FILMED, strict=True):
        np.save(save_frames(src / f"ep_{n}", episode["obs"]) / "rewards.npy", episode["reward"])
    damage(src / "ep_2")
    refusal(src, "ep_2", *words)
    with pytest.warns(UserWarning, match="ep_2"):
        assert_holds(convert(src, on_error="skip"), FILMED[::2])


@pytest.mark.parametrize("numbers", [(0, 5, 10, 15), (1000, 1033, 1067, 1100), ("0.5", "0.75", "1.25", "10.0")])
def test_strides_and_times_are_no_holes(src, numbers):
    for number, frame in zip(numbers, FILMED[0]["obs"], strict=False):
        Image.fromarray(frame).save(src / f"t_{number}.png")
    assert_holds(convert(src), [{"obs": FILMED[0]["obs"][:4]}])


def test_previews_of_some_episodes_are_refused_until_dropped(src):
    truth = make_episodes()
    for index, episode in enumerate(truth):
        np.savez(src / f"rollout_{index}.npz", **episode)
    for index in (0, 1):
        save_gif(src / f"videos/{index}.gif", pictures(RNG, 3))
    refusal(src, "3 rows for 9 steps", "rollout_2.npz", "drop")
    store = convert(src, drop="image")
    assert_holds(store, truth)
    assert "image" not in store.schema


def test_depth_needs_no_extra_and_deep_colour_names_it(tmp_path, monkeypatch):
    import imagecodecs

    frames = np.random.default_rng(0).integers(0, 1 << 16, (3, 8, 8, 3), np.uint16)
    for name, rows in {"grey": frames[..., 0], "colour": frames}.items():
        (tmp_path / name).mkdir()
        for step, frame in enumerate(rows):
            (tmp_path / name / f"{step}.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(frame)))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    library.cache_clear()
    (column,) = (episode := rs.convert(tmp_path / "grey", tmp_path / "a", workers=1, progress=False)[0]).keys()
    assert episode[column].dtype == np.uint16 and np.array_equal(episode[column], frames[..., 0])
    with pytest.raises(rs.MissingExtraError, match="video"):
        rs.convert(tmp_path / "colour", tmp_path / "b", workers=1, progress=False, on_error="skip")
