"""`Augment` against the real Pillow and torchvision: `make check-pictures`."""

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms.v2 import functional

import rolloutstore as rs

STEPS = ("brightness", "contrast", "saturation", "hue")


@pytest.mark.parametrize("codec", ["lz4", "jpeg", "video"])
@pytest.mark.parametrize("hue", [0, 0.5])
@pytest.mark.parametrize("darkest", [0, 150])
def test_every_window_is_within_two_levels_on_average(tmp_path, codec, hue, darkest):
    blocks = np.random.default_rng(0).integers(darkest, 256, (100, 12, 16, 3), np.uint8)
    with rs.Writer(tmp_path / "s", codec={"cam": codec}) as writer:
        writer.add({"cam": blocks.repeat(8, axis=1).repeat(8, axis=2)})
    store, augment = (
        rs.open(tmp_path / "s"),
        rs.Augment(crop=0.9, brightness=0.3, contrast=0.4, saturation=0.5, hue=hue),
    )
    field = rs.Field("cam", resize=(60, 70), augment=augment, channels_first=True)
    (batch,) = rs.Loader(rs.Windows(store, fields=[field]), 100, sampler=rs.Sequential())
    each = zip(store[0]["cam"], batch["cam"], batch["_crop/cam"].tolist(), batch["_jitter/cam"].tolist(), strict=True)
    for stored, (served,), (top, left, height, width), jitter in each:
        small = Image.fromarray(stored).resize((70, 60), Image.BILINEAR, (left, top, left + width, top + height))
        levels = functional.pil_to_tensor(small)
        floats = levels / 255
        for step, factor in zip(STEPS, jitter, strict=True):
            if step != "hue" or hue:
                levels, floats = (getattr(functional, f"adjust_{step}")(frame, factor) for frame in (levels, floats))
        assert (served - 255 * floats).abs().mean() < 1
        assert hue or (served.float() - levels).abs().mean() < 2  # on uint8, torchvision rounds down after each step
