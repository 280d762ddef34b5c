"""Still images and GIFs as rows. Grey is (H, W), a palette becomes its colours, and every bit is kept."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from rolloutstore.errors import MissingExtraError, SourceError
from rolloutstore.ingest.limits import MAX_PIXELS, STREAMED_RATIO, check_decoded_size
from rolloutstore.ingest.rows import Array, FrameRows, blaming, read_ahead
from rolloutstore.media.encoded import library
from rolloutstore.media.jpeg import JpegRows, is_jpeg

from .streams import check_present

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF")  # Pillow's other readers may start programs
_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"II*\0", b"MM\0*")  # JPEG, PNG and TIFF
_JPEG_CHANNELS: dict[str, tuple[int, ...]] = {"RGB": (3,), "L": ()}
# For each EXIF orientation: whether to transpose, and then the direction of the rows and of the columns.
_TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_PNG_DEPTH = 24  # an offset in the file
_BITS, _ORIENTATION, _PLANAR, _SAMPLE_FORMAT = 258, 274, 284, 339  # TIFF tags


def image_rows(
    count: int,
    data: Callable[[int], bytes],
    place: Callable[[int], Path | str],
    *,
    sample: int = 0,
    is_mixed: bool = False,
    is_loose: bool = False,
) -> FrameRows:
    """`data(row)` gives an image's bytes, and `place(row)` says where it is from. All are like the row `sample`.

    JPEG can be kept, unless other formats are mixed in.
    """

    def upright_file(row: int) -> bytes:
        with blaming(place(row)):
            file = data(row)
            if b"Exif" in file[:64] and _orientation(open_image(file)) != 1:
                raise SourceError("it is to be shown turned, and the first frame is not. Use `codec` to decode all.")
        return file

    with blaming(place(sample)):
        image = open_image(first := data(sample))
        if not (is_jpeg(first) and image.mode in _JPEG_CHANNELS and not is_mixed and _orientation(image) == 1):
            return decoded_rows(count, lambda row: decode(data(row)), place, decode(first))
        shape = (image.height, image.width, *_JPEG_CHANNELS[image.mode])
        rows = decoded_rows(count, lambda row: decode(data(row)), place, np.empty(shape, np.uint8))
        rows.encoded = JpegRows(count, upright_file, shape, is_loose=is_loose)
    return rows


def decoded_rows(
    count: int, frame_of: Callable[[int], NDArray[Any]], place: Callable[[int], Path | str], first: NDArray[Any]
) -> FrameRows:
    """Frames that are decoded one by one. Each must have the shape and dtype of `first`."""
    shape, dtype = first.shape, first.dtype

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((stop - start, *shape), dtype)
        for row in range(start, stop):
            with blaming(place(row)):
                frame = frame_of(row)
                if (frame.shape, frame.dtype) != (shape, dtype):
                    raise SourceError(
                        f"the frame is {frame.dtype} of shape {frame.shape}, but the first is {dtype} of shape {shape}."
                    )
            rows[row - start] = frame
        return rows

    return FrameRows((count, *shape), dtype, read)


def is_image(data: bytes) -> bool:
    return data.startswith(_STARTS)


def frame_rows(paths: Sequence[Path]) -> FrameRows:
    is_mixed = len({path.suffix.lower().replace("jpeg", "jpg") for path in paths}) > 1
    return image_rows(
        len(paths), lambda row: paths[row].read_bytes(), paths.__getitem__, is_mixed=is_mixed, is_loose=True
    )


def images_in(column: Array | list[Any], name: str) -> FrameRows | None:
    """The frames of a column whose rows are image files: bytes, or uint8 that zeros may pad."""
    rows = column if isinstance(column, list) else read_ahead(column)

    def data(row: int) -> bytes:
        value = rows[row] if isinstance(rows, list) else rows[row : row + 1]
        return value if isinstance(value, bytes) else np.asarray(value[:]).tobytes()

    first = column[0] if isinstance(column, list) else column[:1]
    is_bytes = isinstance(first, np.ndarray) and (first.dtype == np.uint8 or first.dtype.kind in "SV")
    if not is_image(first.tobytes() if is_bytes else first if isinstance(first, bytes) else b""):
        return None
    is_mixed = isinstance(column, list) and not all(map(is_jpeg, column))
    return image_rows(len(column), data, lambda row: f"row {row} of {name!r}", is_mixed=is_mixed)


def open_image(data: bytes) -> ImageFile.ImageFile:
    check_present(data)
    too_large = SourceError(f"the image has more than {MAX_PIXELS:,} pixels, which is the limit.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise SourceError("the file is corrupt, not an image, or a kind of TIFF that is not read.") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def decode(data: bytes) -> NDArray[Any]:
    """Upright, as a viewer shows it."""
    image = open_image(data)
    transpose, rows, columns = _TURNS.get(_orientation(image), _TURNS[1])
    pixels = _stored_pixels(image, data)
    return (pixels.swapaxes(0, 1) if transpose else pixels)[::rows, ::columns]


def _orientation(image: Image.Image) -> int:
    has_exif = "exif" in image.info or image.format == "TIFF"
    return int(Image.Image.getexif(image).get(_ORIENTATION, 1)) if has_exif else 1  # a PNG's own method decodes it


def _stored_pixels(opened: ImageFile.ImageFile, data: bytes) -> NDArray[Any]:
    image: Image.Image = opened
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise SourceError("it holds several frames. Save them as one file each, or as a GIF.")
    # Other libraries tell Pillow, for the whole process, to fill in what a JPEG lacks.
    if image.format in ("JPEG", "MPO") and opened.fp and data.find(b"\xff\xd9", opened.fp.tell()) < 0:
        raise SourceError("the JPEG is cut off.")
    if image.format == "JPEG" and image.mode in _JPEG_CHANNELS:
        with suppress(MissingExtraError):  # Pillow fills in for lost bytes, and this decoder refuses them
            return np.asarray(JpegRows(1, lambda row: data)[:][0])
    if image.format == "PNG":
        image.verify()  # decoding alone skips the checksums
        image = open_image(data)
        if data[_PNG_DEPTH] == 16:  # of colour, Pillow would keep only the high byte
            is_grey = image.mode.startswith("I")
            return np.asarray(image, np.uint16) if is_grey else np.asarray(library("imagecodecs").png_decode(data))
    if isinstance(image, TiffImagePlugin.TiffImageFile) and _is_beyond_pillow(image):
        pixels = np.asarray(library("imagecodecs").tiff_decode(data))
        return np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 and image.tag_v2.get(_PLANAR) == 2 else pixels
    return plain_pixels(image)


def plain_pixels(image: Image.Image) -> NDArray[Any]:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode in ("1", "CMYK", "YCbCr"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return np.asarray(image)


def _is_beyond_pillow(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Pillow cuts colour to 8 bits, wraps unsigned 32, and turns a TIFF, but no other format, by itself."""
    tags = image.tag_v2
    bits, is_unsigned = tags.get(_BITS, (1,)), tags.get(_SAMPLE_FORMAT, (1,))[0] == 1
    is_deep = max(bits) > (8 if len(bits) > 1 else 16 if is_unsigned else 32)
    is_beyond = bool(is_deep or tags.get(_ORIENTATION, 1) != 1)
    if is_beyond and image.mode in ("1", "P", "PA", "CMYK", "YCbCr"):
        raise SourceError(f"a TIFF of mode {image.mode} that is turned or has 16 bits is not read. Save it as RGB.")
    return is_beyond


_TICK = 10  # a GIF keeps durations in hundredths of a second


def gif_rows(path: Path, steps: int | None) -> FrameRows:
    """Writers merge equal frames into one longer frame, which is undone here. `steps` is the episode's length."""
    with blaming(path):
        data = path.read_bytes()
        width, height = open_image(data).size
        repeats = _repeats(_durations(data), steps)
        check_decoded_size(int(repeats.sum()) * width * height * 3, len(data), STREAMED_RATIO)
    ends = np.cumsum(repeats)
    image: Any = None

    def frame_of(row: int) -> NDArray[np.uint8]:
        nonlocal image
        image = image or open_image(path.read_bytes())
        image.seek(int(np.searchsorted(ends, row, "right")))
        pixels = np.asarray(image.convert("RGB"))
        if row + 1 == ends[-1]:
            image = None
        return pixels

    return decoded_rows(int(ends[-1]), frame_of, lambda row: path, np.empty((height, width, 3), np.uint8))


def _durations(data: bytes) -> NDArray[np.int64]:
    """Walks the blocks without decoding. Pillow would take a file cut between frames for a shorter one."""

    def palette_bytes(flags: int) -> int:
        return 3 << ((flags & 7) + 1) if flags & 0x80 else 0

    if not data.startswith(b"GIF"):
        raise SourceError("it is not a GIF.")
    durations, duration = [], 0
    try:
        at = 13 + palette_bytes(data[10])
        while data[at] != 0x3B:
            if data[at] == 0x2C:
                durations.append(duration)
                at += 11 + palette_bytes(data[at + 9])
            elif data[at] == 0x21:
                if data[at + 1] == 0xF9:
                    duration = _TICK * int.from_bytes(data[at + 4 : at + 6], "little")
                at += 2
            elif data[at]:
                raise SourceError(f"the GIF is corrupt at byte {at:,}.")
            while data[at]:
                at += data[at] + 1
            at += 1
    except IndexError:
        raise SourceError(f"the GIF is cut off after {len(durations)} frames.") from None
    return np.array(durations, np.int64)


def _repeats(durations: NDArray[np.int64], steps: int | None) -> NDArray[np.int64]:
    """How many frames each stored one stands for."""
    once = np.ones_like(durations)
    shortest, longest = int(durations.min()), int(durations.max())
    if shortest == 0 or len(durations) == steps:
        return once
    # Durations were rounded to ticks after merging, so the true one may lie between two.
    periods = [shortest, *(shortest + np.arange(1, 10 * _TICK) / 10)]
    if steps is None:
        if longest - shortest <= _TICK and longest < 2 * shortest:
            return once
        divisor = math.gcd(*durations.tolist())
        periods.insert(1, divisor if divisor > _TICK else shortest)
    else:
        periods += [durations.sum() / rows for rows in (steps, steps + 1) if durations.sum() >= 2 * _TICK * rows]
    fitting = []
    for period in periods:
        counts = np.maximum(1, np.rint((durations + (_TICK / 2 if period % _TICK else 0)) / period))
        if (np.abs(counts * period - durations) < _TICK).all():
            fitting.append(counts.astype(np.int64))
    # A period that the durations show by themselves is trusted first: the GIF may truly be too short.
    if fitting and steps is not None:
        plain = [c for c in fitting if c.min() == 1 or longest > shortest or len(durations) == 1]
        return next((c for c in plain if c.sum() in (steps, steps + 1)), fitting[0])
    return fitting[0] if fitting else once
