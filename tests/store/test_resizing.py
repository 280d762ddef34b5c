"""`resize` blends pictures, takes the nearest pixel of depth and labels, and leaves other matrices alone."""

import numpy as np
import pytest
from PIL import Image

import rolloutstore as rs

RANDOM = np.random.default_rng(0)
COLUMNS = {
    "image": RANDOM.integers(0, 256, (3, 40, 50, 3), np.uint8),
    "range": RANDOM.integers(0, 2, (3, 40, 50), np.uint16) * 2000,
    "wrist_depth": RANDOM.random((3, 40, 50), np.float32),
    "seg": RANDOM.integers(0, 3, (3, 40, 50), np.uint8) * 9,
    "mask": RANDOM.random((3, 40, 50)) < 0.5,
    "tokens": RANDOM.random((3, 40, 50), np.float32),
    "heatmap": RANDOM.random((3, 40, 50), np.float32),
}
NEAREST = ["range", "wrist_depth", "seg", "mask"]


def by_pillow(name):
    kind = Image.Resampling.NEAREST if name in NEAREST else Image.Resampling.BILINEAR
    return np.stack([np.asarray(Image.fromarray(frame).resize((23, 17), kind)) for frame in COLUMNS[name]])


@pytest.fixture
def store(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add(COLUMNS)
    return rs.open(tmp_path / "s")


@pytest.mark.parametrize("way", ["save", "convert"])
@pytest.mark.parametrize("named", [[], ["heatmap"]])
def test_only_pictures_and_named_columns_are_resized(store, tmp_path, way, named):
    resize = dict.fromkeys(["*", *named], (17, 23)) if named else (17, 23)
    if way == "save":
        small = store.save(tmp_path / "small", resize=resize)
    else:
        np.savez(tmp_path / "episode.npz", action=np.arange(3.0), **{k: v for k, v in COLUMNS.items() if k != "mask"})
        small = rs.convert(tmp_path / "episode.npz", tmp_path / "small", resize=resize, progress=False)
    for name in COLUMNS.keys() - ({"mask"} if way == "convert" else set()):
        stored = "obs" if name not in small.schema else name
        wanted = by_pillow(name) if name in ("image", *NEAREST, *named) else COLUMNS[name]
        np.testing.assert_array_equal(small[0][stored][:], wanted, strict=True, err_msg=name)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_field_uses_the_same_filter(store, name):
    served = rs.Windows(store, 3, fields={"x": rs.Field(name, resize=(17, 23))})[0]["x"]
    np.testing.assert_array_equal(served, by_pillow(name), strict=True)


def test_labels_in_a_lossy_codec_are_not_blended_by_its_decoder(store, tmp_path):
    coded = store.save(tmp_path / "coded", codec={"seg": "jpeg"})
    served = rs.Windows(coded, 3, fields={"x": rs.Field("seg", resize=(17, 23))})[0]["x"]
    wanted = [Image.fromarray(frame).resize((23, 17), Image.Resampling.NEAREST) for frame in coded[0]["seg"][:]]
    np.testing.assert_array_equal(served, np.stack(wanted))


def test_a_resize_that_finds_nothing_says_how_to_name_a_column(store, tmp_path):
    with pytest.raises(rs.ArgumentError, match="name it"):
        store.save(tmp_path / "small", columns=["tokens"], resize=8)
    with pytest.raises(rs.ArgumentError, match="Did you mean 'heatmap'"):
        store.save(tmp_path / "small", resize={"heatmaps": 8})
