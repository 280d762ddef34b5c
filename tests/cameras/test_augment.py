"""`fit` and `Augment`, against Pillow and against torchvision's formulas."""

import pickle
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader

import rolloutstore as rs

STEPS, HEIGHT, WIDTH = 9, 48, 64
CODECS = ["lz4", "zstd", "raw", "keyframe", "jpeg", "video"]
COLOURS = {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5}


def scene(seed, count, height=HEIGHT, width=WIDTH):
    blocks = np.random.default_rng(seed).integers(0, 256, (count, -(-height // 3), -(-width // 3), 3), np.uint8)
    return blocks.repeat(3, axis=1).repeat(3, axis=2)[:, :height, :width]


def write(path, episodes, codec="auto"):
    with rs.Writer(path, codec=codec) as writer:
        for episode in episodes:
            writer.add({"action": np.arange(STEPS), **episode})
    return rs.open(path)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The same camera in each codec, with its depth and its labels."""
    episodes = []
    for seed in range(3):
        frames = scene(seed, STEPS + 1)
        others = {"depth": frames[..., 0] * np.uint16(200), "seg": frames, "mask": frames[..., 1] > 127}
        others |= {"far_depth": frames[:, ::2, ::2, 2].astype(np.float32), "heat": frames.astype(np.float32)}
        others |= {"planar": frames.transpose(0, 3, 1, 2), "grey": frames[..., 0]}
        episodes.append(dict.fromkeys(CODECS, frames) | others)
    return write(tmp_path_factory.mktemp("augment") / "s", episodes, {codec: codec for codec in CODECS})


def resized(frame, size, crop=None):
    """Pillow's, on a frame whose edge is repeated as far as the crop leaves it."""
    top, left, height, width = (0, 0, *frame.shape[:2]) if crop is None else np.asarray(crop).tolist()
    outside = np.ceil([-top, top + height - frame.shape[0], -left, left + width - frame.shape[1]]).clip(0).astype(int)
    padded = np.pad(frame, [outside[:2], outside[2:], (0, 0)][: frame.ndim], "edge")
    top, left = top + outside[0], left + outside[2]
    narrow = Image.fromarray(padded).resize(
        (size[1], len(padded)), Image.BILINEAR, (left, 0, left + width, len(padded))
    )
    return np.asarray(narrow.resize(size[::-1], Image.BILINEAR, (0, top, size[1], top + height)))


def nearest(frame, size, crop):
    top, left, height, width = crop.tolist()
    rows, columns = (
        top + (np.arange(size[0]) + 0.5) * height / size[0],
        left + (np.arange(size[1]) + 0.5) * width / size[1],
    )
    return frame.take(np.floor(rows).astype(int), 0, mode="clip").take(np.floor(columns).astype(int), 1, mode="clip")


def jittered(frame, brightness, contrast, saturation, hue):
    shares = np.array([0.299, 0.587, 0.114])
    frame = (frame * brightness).clip(0, 255)
    frame = (contrast * frame + (1 - contrast) * (frame @ shares).mean()).clip(0, 255)
    return (saturation * frame + (1 - saturation) * (frame @ shares)[..., None]).clip(0, 255)


def each(store, batch, column):
    """Each window's place in the batch, its episode's rows, and its start."""
    for at, (id, start) in enumerate(zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True)):
        yield at, store.by_id(id)[column][:], start


def first_batch(windows, size=12, **options):
    return next(iter(rs.Loader(windows, size, output="numpy", **options)))


@pytest.mark.parametrize("codec", CODECS)
def test_a_crop_is_pillows_and_jitter_is_torchvisions_between_black_bars(store, codec, kernel):
    options = {"rows": 2, "resize": 40, "fit": "pad"}
    fields = {
        "cropped": rs.Field(codec, augment=rs.Augment(crop=(0.5, 1), key="top"), **options),
        "jittered": rs.Field(codec, augment=rs.Augment(crop=(0.5, 1), key="top", **COLOURS), **options),
        "floats": rs.Field(
            codec, augment=rs.Augment(crop=(0.5, 1), key="top", **COLOURS), scale=0.5, channels_first=True, **options
        ),
    }
    batch = first_batch(rs.Windows(store, 3, fields=fields))
    assert np.array_equal(batch["floats"], batch["jittered"].transpose(0, 1, 4, 2, 3) * np.float32(0.5))
    assert not batch["jittered"][:, :, :5].any() and not batch["jittered"][:, :, 35:].any()
    for at, frames, start in each(store, batch, codec):
        for row in range(2):
            want = resized(frames[start + row], (30, 40), batch["_crop/cropped"][at])
            assert np.array_equal(batch["cropped"][at, row, 5:35], want)
            errors = batch["jittered"][at, row, 5:35] - jittered(want, *batch["_jitter/jittered"][at].tolist())
            assert np.abs(errors).max() < 1.3


@pytest.mark.parametrize(
    ("fit", "size", "crop", "place"),
    [
        ("pad", (32, 32), None, np.s_[4:28]),
        ("pad", (24, 41), None, np.s_[:, 4:36]),
        ("crop", (32, 32), (0, 8, 48, 48), np.s_[:]),
        ("crop", (10, 40), (16, 0, 16, 64), np.s_[:]),
        ("crop", (48, 33), (0, 15, 48, 33), np.s_[:]),
    ],
)
def test_fit_keeps_the_aspect(store, fit, size, crop, place):
    fields = {name: rs.Field(name, resize=size, fit=fit) for name in ("jpeg", "planar", "grey", "depth")}
    item = rs.Windows(store, fields=fields)[0]
    assert not any(name.startswith("_crop") for name in item)
    for name, served in item.items():
        if name in fields:
            frame, served = (np.moveaxis(x, 0, -1) if name == "planar" else x for x in (store[0][name][0], served[0]))
            want, filled = np.zeros_like(served), served[place].shape[:2]
            box = np.array(crop or (0, 0, HEIGHT, WIDTH))
            want[place] = nearest(frame, filled, box) if name == "depth" else resized(frame, filled, box)
            assert np.array_equal(served, want)


def test_depth_and_labels_take_the_nearest_pixel_of_their_cameras_draw_and_keep_their_values(store, kernel):
    augment = rs.Augment(crop=0.8, shift=3, hue=0.2, key="top", **COLOURS)
    names = ["video", "depth", "far_depth", "seg", "mask", "grey"]
    fields = {name: rs.Field(name, resize=(24, 32), augment=augment) for name in names}
    fields["metres"] = rs.Field("depth", resize=(24, 32), augment=augment, scale=0.5)
    batch = first_batch(rs.Windows(store, fields=fields))
    assert np.array_equal(batch["metres"], batch["depth"] * np.float32(0.5))
    assert np.allclose(batch["_crop/far_depth"] * 2, batch["_crop/video"], atol=0.02)
    for name in names[1:]:
        crops = batch["_crop/far_depth" if name == "far_depth" else "_crop/video"]
        for at, frames, start in each(store, batch, name):
            want = (resized if name == "grey" else nearest)(frames[start], (24, 32), crops[at])
            assert np.array_equal(batch[name][at, 0], want)


def test_float_pictures_are_blended_but_not_jittered(store):
    batch = first_batch(rs.Windows(store, 2, fields=[rs.Field("heat", resize=(9, 20), augment=rs.Augment(crop=0.7))]))
    for at, frames, start in each(store, batch, "heat"):
        assert np.array_equal(
            batch["heat"][at, 1, ..., 2], resized(frames[start + 1, ..., 2], (9, 20), batch["_crop/heat"][at])
        )
    with pytest.raises(rs.ArgumentError, match="Store it as uint8"):
        rs.Windows(store, fields=[rs.Field("heat", augment=rs.Augment(brightness=0.1))])


@pytest.mark.parametrize("column", ["keyframe", "lz4", "video", "grey", "heat", "depth"])
def test_shift_is_drqs_for_whole_stacks_and_each_field_has_its_own(store, column, kernel):
    options = {"stack": 3, "augment": rs.Augment(shift=4), "fill": 7}
    fields = {"obs": rs.Field(column, **options), "next": rs.Next(column, terminated=False, **options)}
    batch = first_batch(rs.Windows(store, 2, pad=(1, 0), fields=fields), 27)
    assert not np.array_equal(batch["_crop/obs"], batch["_crop/next"])
    for at, frames, start in each(store, batch, column):
        padded = np.pad(frames, [(0, 0), (4, 4), (4, 4), (0, 0)][: frames.ndim], "edge")
        for ahead, name in enumerate(fields):
            top, left, height, width = (batch[f"_crop/{name}"][at] + (4, 4, 0, 0)).astype(int)
            for row, t in enumerate((start, start + 1)):
                stack = padded[np.maximum(t + ahead - np.arange(3)[::-1], 0), top : top + height, left : left + width]
                assert (batch[name][at, row] == (stack if t >= 0 else 7)).all()


def test_a_shift_counts_served_pixels(store):
    fields = {
        "plain": rs.Field("lz4", resize=(24, 32)),
        "moved": rs.Field("lz4", resize=(24, 32), augment=rs.Augment(shift=2)),
    }
    batch = first_batch(rs.Windows(store, fields=fields))
    for plain, moved, crop in zip(batch["plain"], batch["moved"], batch["_crop/moved"], strict=True):
        down, right = (crop[:2] / 2).astype(int)
        assert np.array_equal(moved[0, 3:-3, 3:-3], plain[0, 3 + down : down - 3, 3 + right : right - 3])


def test_a_crop_that_is_served_at_its_own_size_is_not_blurred(store):
    batch = first_batch(rs.Windows(store, fields=[rs.Field("raw", resize=(36, 48), augment=rs.Augment(crop=0.75))]))
    for at, frames, start in each(store, batch, "raw"):
        top, left = batch["_crop/raw"][at, :2].astype(int)
        assert np.array_equal(batch["raw"][at, 0], frames[start, top : top + 36, left : left + 48])


def test_draws_are_uniform_over_their_ranges(store):
    fields = {
        "a": rs.Field("grey", resize=2, augment=rs.Augment(crop=(0.5, 0.75), brightness=1.5, contrast=(2, 3), hue=0.1)),
        "b": rs.Field("grey", resize=(3, 4), augment=rs.Augment(shift=2)),
    }
    batch = first_batch(rs.Windows(store, fields=fields), 4000, sampler=rs.Uniform())
    crop, jitter = batch["_crop/a"], batch["_jitter/a"]
    assert np.allclose(crop[:, 2] / HEIGHT, crop[:, 3] / WIDTH, atol=1e-3) and (jitter[:, 2] == 1).all()
    places = crop[:, :2] / ((HEIGHT, WIDTH) - crop[:, 2:])
    fractions = np.stack(
        [*places.T, (crop[:, 2] / HEIGHT - 0.5) * 4, jitter[:, 0] / 2.5, jitter[:, 1] - 2, jitter[:, 3] * 5 + 0.5]
    )
    assert np.abs(np.sort(fractions) - np.linspace(0, 1, 4000)).max() < 0.035
    assert np.abs(np.corrcoef(fractions) - np.eye(6)).max() < 0.06
    moves, counts = np.unique(batch["_crop/b"][:, :2] / 16, axis=0, return_counts=True)
    assert moves.tolist() == [[y, x] for y in range(-2, 3) for x in range(-2, 3)] and counts.min() > 110


def test_centred_is_the_middle_of_the_mean_crop_also_for_add_columns(store, tmp_path):
    augment = rs.Augment(crop=(0.5, 1), shift=2, hue=0.3, **COLOURS)
    field = rs.Field("jpeg", resize=(12, 20), augment=augment.centred())
    batch = pickle.loads(pickle.dumps(rs.Windows(store[:1], fields=[field])))[:]
    assert (batch["_crop/jpeg"] == (6, 8, 36, 48)).all() and (batch["_jitter/jpeg"] == (1, 1, 1, 0)).all()
    want = [resized(frame, (12, 20), (6, 8, 36, 48)) for frame in store[0]["jpeg"]]
    assert np.array_equal(batch["jpeg"][:, 0], want[:STEPS])
    copy = store.save(tmp_path / "copy", columns=["jpeg", "action"])
    assert np.array_equal(copy.add_columns(lambda x: {"small": x}, inputs=[field], progress=False)[0]["small"], want)
    with pytest.raises(rs.ArgumentError, match=r"augment.centred\(\)"):
        copy.add_columns(lambda x: {"y": x}, inputs=[rs.Field("jpeg", resize=8, augment=augment)], progress=False)


def test_goals_stored_next_frames_and_pictures_of_an_episode(tmp_path):
    frames = scene(0, STEPS + 1)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"cam": frames[:-1], "next_cam": frames[1:, ::-1]}, meta={"target": frames[-1]})
    options = {"resize": (20, 30), "augment": rs.Augment(crop=0.6)}
    fields = {
        "goal": rs.Goal("cam", future=1, stack=2, **options),
        "next": rs.Next("cam", stack=3, **options),
        "target": rs.Field("target", **options),
    }
    batch = first_batch(rs.Windows(rs.open(tmp_path / "s"), fields=fields))
    for at, start in enumerate(batch["_start"].tolist()):
        seen = {name: [*(resized(frame, (20, 30), batch[f"_crop/{name}"][at]) for frame in frames)] for name in fields}
        assert np.array_equal(batch["goal"][at, 1], seen["goal"][start + batch["goal/offset"][at]])
        assert np.array_equal(batch["target"][at], seen["target"][-1])
        for row, served in zip(range(start - 1, start + 2), batch["next"][at, 0], strict=True):
            assert np.array_equal(
                served, resized(frames[row, ::-1] if row > 0 else frames[0], (20, 30), batch["_crop/next"][at])
            )


def augmented(store, column="video", **options):
    field = rs.Field(column, rows=2, resize=32, fit="pad", augment=rs.Augment(crop=0.9, **options))
    return rs.Windows(store, 4, fields={"cam": field})


def test_draws_follow_the_seed_and_not_the_threads_and_resume_exactly(store):
    windows = augmented(store, hue=0.1, **COLOURS)

    def two_epochs(loader):
        return [batch["cam"].tobytes() + batch["_crop/cam"].tobytes() for _ in range(2) for batch in loader]

    want = two_epochs(rs.Loader(windows, 4, output="numpy", threads=0, sampler=rs.Sequential()))
    assert two_epochs(rs.Loader(windows, 4, output="numpy", threads=5, prefetch=4, sampler=rs.Sequential())) == want
    want = two_epochs(rs.Loader(windows, 4, output="numpy", threads=0))
    assert len(set(want + two_epochs(rs.Loader(windows, 4, output="numpy", seed=1)))) == 2 * len(want)
    stopped, resumed = (rs.Loader(windows, 4, output="numpy", threads=3) for _ in range(2))
    list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert two_epochs(resumed) == want[2:]
    with pytest.raises(rs.ArgumentError, match=r"hue=0\.1"):
        rs.Loader(augmented(store, **COLOURS), 4).load_state_dict(stopped.state_dict())


def test_cameras_of_any_shape_fit_one_mix(store, tmp_path):
    tall = write(tmp_path / "tall", [{"cam": scene(5, STEPS, 64, 32)}], "keyframe")
    sources = {
        "wide": augmented(store),
        "tall": augmented(tall, "cam"),
        "plain": rs.Windows(tall, 4, fields=[rs.Field("cam", rows=2, resize=32, fit="pad")]),
        "blind": rs.Windows(tall, 4, fields=["action"]),
    }
    batch = first_batch(rs.Mix(sources), 60)
    assert set(batch["_source"]) == {0, 1, 2, 3}
    for at, (source, id, start) in enumerate(zip(*(batch[n] for n in ("_source", "_episode", "_start")), strict=True)):
        want, crop = np.zeros((32, 32, 3), np.uint8), batch["_crop/cam"][at]
        if source == 0:
            want[4:28] = resized(store[id]["video"][start + 1], (24, 32), crop)
        elif source < 3:
            want[:, 8:24] = resized(tall[id]["cam"][start + 1], (32, 16), crop)
        assert np.array_equal(batch["cam"][at, 1], want)
        assert source != 2 or [*crop, *batch["_jitter/cam"][at]] == [0, 0, 64, 32, 1, 1, 1, 0]


def test_a_stock_dataloaders_workers_draw_afresh(store):
    windows = augmented(store[:1])
    loader = DataLoader(windows, 3, num_workers=2, collate_fn=windows.collate)
    batches = [{name: tensor.numpy() for name, tensor in batch.items()} for _ in range(2) for batch in loader]
    assert len({crop.tobytes() for batch in batches for crop in batch["_crop/cam"]}) == 2 * len(windows)
    for at, frames, start in each(store, batches[-1], "video"):
        assert np.array_equal(
            batches[-1]["cam"][at, 0, 4:28], resized(frames[start], (24, 32), batches[-1]["_crop/cam"][at])
        )


def test_normalize_comes_last_and_takes_bars_for_black(store):
    options = {"resize": 32, "fit": "pad", "channels_first": True, "augment": rs.Augment(crop=0.9, key="a", **COLOURS)}
    plain = rs.Field("jpeg", **options)
    served = rs.Windows(store, fields=[plain]).stats("jpeg").standard()
    fields = {
        "plain": plain,
        "channels": rs.Field(
            "jpeg", normalize=rs.Normalizer(np.array([10.0, 20, 30]), np.array([2.0, 4, 8])), **options
        ),
        "stored": rs.Field("jpeg", normalize=store.stats("jpeg"), **options),
        "served": rs.Field("jpeg", normalize=served, **options),
    }
    batch = first_batch(rs.Windows(store, fields=fields), 27)
    assert np.allclose(
        batch["channels"],
        (batch["plain"] - np.reshape([10, 20, 30], (3, 1, 1))) / np.reshape([2, 4, 8], (3, 1, 1)),
        atol=1e-4,
    )
    assert np.allclose(batch["served"], served(batch["plain"]), atol=1e-4)
    stats = store.stats("jpeg")
    assert abs(batch["stored"][..., 4:28, :].mean()) < 0.2
    assert np.allclose(batch["stored"][..., :4, :], -stats.mean.mean() / stats.std.mean(), atol=0.15)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [rs.Field("lz4", fit="pad")], "fit='pad' needs the size"),
        (lambda: [rs.Field("lz4", augment=rs.Augment(crop=0.9))], "crop needs the size"),
        (lambda: [rs.Field("lz4", resize=8, fit="letterbox")], "fit must be"),
        (lambda: [rs.Field("lz4", augment=lambda frame: frame)], "augment takes"),
        (lambda: [rs.Field("action", augment=rs.Augment(shift=1))], "augment is for pictures"),
        (lambda: [rs.Relative("action", to="action", augment=rs.Augment())], "no resize, augment"),
        (lambda: [rs.Field("lz4", augment=rs.Augment(shift=48))], "can move all"),
        (lambda: rs.Augment(crop=224), "crop must be a number from 0 to 1"),
        (lambda: rs.Augment(crop=(0, 1)), "cannot be 0"),
        (lambda: rs.Augment(crop=(0.9, 0.5)), "the least and the greatest"),
        (lambda: rs.Augment(shift=-1), "shift must be an integer"),
        (lambda: rs.Augment(brightness=float("nan")), "brightness must be"),
        (lambda: rs.Augment(contrast=(0, 8)), "from 0 to 7"),
        (lambda: rs.Augment(hue=0.6), "hue must be"),
        (lambda: rs.Augment(key=1), "key must be"),
        (
            lambda: [rs.Field(name, augment=rs.Augment(shift=2, key="top")) for name in ("lz4", "far_depth")],
            "different parts of a scene",
        ),
        (
            lambda: [
                rs.Field(c, resize=8, augment=rs.Augment(crop=x, key="a")) for c, x in (("lz4", 0.9), ("depth", None))
            ],
            "different parts of a scene",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(store, make, message):
    with pytest.raises(rs.ArgumentError, match=message):
        rs.Windows(store, fields=make())
