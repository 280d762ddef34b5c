"""The kernel's crops, resizing, jitter and decoded frames, against Pillow, FFmpeg and the twin."""

import colorsys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rolloutstore.kernel import backend, frames
from rolloutstore.kernel.frames import FrameGroup, Matrix
from rolloutstore.kernel.gather import convert
from rolloutstore.kernel.rendering import NO_JITTER, Rendering, rendered
from rolloutstore.kernel.source import COPY, Conversion, Operation

BT601 = Matrix(128, 9539, 16525, -3209, -6660, 13075)
SIDES = st.one_of(st.integers(1, 40), st.integers(1, 150))


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def one(picture, size, box, jitter=NO_JITTER):
    views = np.array([[*box, *jitter]], np.float32)
    out = np.empty((*size, 3), np.uint8)
    rendering = Rendering(picture.shape, 1, False, True, size, (0, 0, *size), views)
    convert(picture, picture.nbytes, out, Conversion(rendering=rendering))
    return out


@st.composite
def renderings(draw, even=False):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    stored = np.array([draw(SIDES), draw(SIDES)]) * (2 if even else 1)
    filled = stored if draw(st.booleans()) else np.array([draw(SIDES), draw(SIDES)])
    channels, blends = 3 if even else draw(st.sampled_from([1, 2, 3, 3, 3, 4, 9])), draw(st.booleans())
    item = 1 if blends or even else draw(st.sampled_from([1, 2, 4, 8]))
    before, after = rng.integers(0, 4, (2, 2)) * draw(st.booleans())
    views = []
    for _ in range(2):
        step = draw(st.sampled_from([1, 256]))
        sides = stored if draw(st.booleans()) else rng.integers(1, stored * step + 1) / step
        corner = rng.integers(-3 * step, (stored - sides + 3) * step + 1) / step
        jitter = [*rng.uniform(0, draw(st.sampled_from([2, 7])), 3), rng.uniform(-0.5, 0.5) * draw(st.booleans())]
        views.append([*corner, *sides, *(jitter if draw(st.booleans()) else NO_JITTER)])
    size, place = tuple((before + filled + after).tolist()), (*before.tolist(), *filled.tolist())
    is_planar = not even and draw(st.booleans())
    return Rendering((*stored.tolist(), channels), item, is_planar, blends, size, place, np.array(views, np.float32))


@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.integers(0, 1000))
@settings(max_examples=60)
def test_blending_is_pillows_to_the_bit(kernel, stored, size, seed):
    rng, picture = np.random.default_rng(seed), noise((*stored, 3), seed)
    height, width = rng.integers(1, np.multiply(stored, 256) + 1) / 256
    top, left = rng.integers(0, np.subtract(stored, (height, width)) * 256 + 1) / 256
    image, ours = Image.fromarray(picture), one(picture, size, (top, left, height, width))
    narrow = image.resize((size[1], stored[0]), Image.BILINEAR, (left, 0, left + width, stored[0]))
    assert np.array_equal(ours, narrow.resize(size[::-1], Image.BILINEAR, (0, top, size[1], top + height)))
    at_once = image.resize(size[::-1], Image.BILINEAR, (left, top, left + width, top + height))
    assert np.abs(ours.astype(int) - at_once).max() <= 1  # Pillow 13 may go down first


@given(renderings(), st.booleans(), st.booleans())
@settings(max_examples=150)
def test_the_c_renders_as_the_twin_does(kernel, rendering, transposes, to_floats):
    if kernel == "numpy":
        return
    (height, width, channels), dtype = rendering.stored, np.dtype(f"u{rendering.item}")
    rows = noise((4, height * width * channels * rendering.item)).view(dtype)
    want = np.stack([rendered(row, rendering, rendering.views[at // 2]) for at, row in enumerate(rows)])
    conversion = Conversion(rendering=rendering)
    if rendering.item == 1:
        moved = channels if transposes and not rendering.is_planar else 1
        operation = Operation.UINT8_TO_FLOAT32 if to_floats else Operation.UINT8_TO_UINT8
        conversion, want = Conversion(operation, moved, 0.5, rendering), np.moveaxis(want, -1, 1) if moved > 1 else want
        want = want * np.float32(0.5) if to_floats else want
    out = np.empty(want.shape, want.dtype)
    convert(rows, rows[0].nbytes, out, conversion)
    assert np.array_equal(out, want)


@pytest.mark.parametrize("hue", [-0.5, -0.3, -0.02, 0.1, 1 / 3, 0.5])
def test_hue_turns_as_in_hsv(kernel, hue):
    picture = np.concatenate([noise((8, 40, 3)), noise((4, 40, 3), 1) // 128 * 255])
    turned = (colorsys.rgb_to_hsv(*pixel) for pixel in picture.reshape(-1, 3).astype(float))
    want = np.reshape([colorsys.hsv_to_rgb((h + hue) % 1, s, v) for h, s, v in turned], picture.shape)
    assert np.abs(one(picture, (12, 40), (0, 0, 12, 40), (1, 1, 1, hue)) - want).max() < 1.1


@given(renderings(even=True), st.booleans(), st.booleans())
@settings(max_examples=60)
def test_planes_are_served_as_their_rgb_would_be(kernel, rendering, renders, transposes):
    shape, group = rendering.stored, FrameGroup(2, np.prod(rendering.stored), BT601)
    for row in range(2):
        pixels = group.add(row)
        pixels[:] = noise(len(pixels), row)
    offsets, places = np.array([0, 0, 0, group.frames.shape[1]]), np.array([1, 0, 2, 3])
    rgb = np.stack(
        [frames._rgb_of(group.frames[row, frames.HEADER_BYTES :], *shape[:2], BT601) for row in (0, 0, 0, 1)]
    )
    conversion = Conversion(Operation.UINT8_TO_FLOAT32, 3 if transposes else 1, 0.5, rendering if renders else None)
    out, want = np.empty((2, 4, 3 * np.prod(rendering.size if renders else shape[:2])), np.float32)
    convert(rgb, rgb[0].nbytes, want, conversion)
    assert frames.serve(group.frames, shape, offsets, places, out, conversion).all()
    assert np.array_equal(out, want)


@pytest.mark.parametrize("sealer", ["numpy", "portable", "avx2"])
def test_a_frame_with_any_wrong_byte_or_another_key_is_not_served(kernel, sealer):
    group, keys, zero = FrameGroup(1, 6 * 10 * 3, BT601), np.array([77]), np.zeros(1, np.int64)
    group.add(0)[:] = noise(90)
    backend.select(sealer)
    frames.seal(group.frames, keys)
    backend.select(kernel)
    data, out = group.frames[0], np.empty((1, 180), np.uint8)

    def is_served(data, offset=zero, keys=keys):
        return frames.serve(data, (6, 10, 3), offset, zero, out, COPY, keys).item()

    assert is_served(data)
    assert not is_served(data, keys=keys + 1) and not is_served(data[:-1]) and not is_served(np.zeros_like(data))
    assert not any(is_served(data, zero + offset) for offset in (-1, 1, len(data), 1 << 62))
    assert not any(is_served(data ^ (np.arange(len(data)) == at).astype(np.uint8)) for at in range(len(data)))


@pytest.mark.parametrize(
    "change",
    [
        {"stored": (8, 9, 3)},
        {"item": 2},
        {"size": (5, 4)},
        {"place": (1, 0, 4, 4)},
        {"place": (0, -1, 4, 4)},
        {"place": (0, 0, 0, 4)},
        *(
            {"views": np.array([view], np.float32)}
            for view in ([0, 0, 9, 8, *NO_JITTER], [np.nan, 0, 8, 8, *NO_JITTER])
        ),
        {"views": np.array([[0, 0, 8, 8, 8, 1, 1, 0]], np.float32)},
        {"views": np.zeros((0, 8), np.float32)},
    ],
)
def test_the_c_refuses_a_rendering_that_does_not_fit(change):
    sound = Rendering((8, 8, 3), 1, False, True, (4, 4), (0, 0, 4, 4), np.array([[0, 0, 8, 8, *NO_JITTER]], np.float32))
    rows, out = noise(192), np.empty(48, np.uint8)
    backend.native.convert(rows, 192, out, Conversion(rendering=sound))
    with pytest.raises(ValueError, match="the kernel requires"):
        backend.native.convert(rows, 192, out, Conversion(rendering=sound._replace(**change)))
