"""What the outer blocks of an mp4, avi or Matroska file show, and FFmpeg passes over."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from rolloutstore.media.encoded import MediaError

_MATROSKA, _MATROSKA_SEGMENT = b"\x1aE\xdf\xa3", b"\x18S\x80g"
# An mp4 track's list of headers: its version, their number, and the first one's size and format.
_HEADERS = re.compile(rb"stsd\0{4}(.{4}).{4}(?:avc[13]|hvc1|hev1|av01|vp09|mp4v)", re.DOTALL)


def check_whole(file: BinaryIO) -> None:
    """FFmpeg plays a file that is cut off between two frames as a shorter one."""
    size, end = file.seek(0, io.SEEK_END), max((stop for _, _, stop in _blocks(file)), default=0)
    if end > size + 1:  # an AVI block may lack its byte of padding
        raise MediaError(f"the video is cut off: it has {size:,} of {end:,} bytes")


def has_several_headers(file: BinaryIO) -> bool:
    """Whether a whole file is an mp4 that joins clips of different settings."""
    for header, start, stop in _blocks(file):
        if header[4:8] == b"moov":
            file.seek(start)
            return any(int.from_bytes(count, "big") > 1 for count in _HEADERS.findall(file.read(stop - start)))
    return False


def _blocks(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Each one's first bytes, start and stop, for as long as they state their sizes."""
    size, start = file.seek(0, io.SEEK_END), file.seek(0)
    block_bytes = {b"RIFF": _avi_block, _MATROSKA: _matroska_block}.get(file.read(4), _mp4_block)
    while start + 8 <= size and file.seek(start) == start and (length := block_bytes(header := file.read(16))):
        yield header, start, start + length
        start += length


def _mp4_block(header: bytes) -> int:
    """The size of the block that has this header, or 0 if the header does not state it."""
    size = int.from_bytes(header[:4], "big")
    return 0 if not header[4:8].isalnum() else int.from_bytes(header[8:16], "big") if size == 1 else size


def _avi_block(header: bytes) -> int:
    size = int.from_bytes(header[4:8], "little")
    return 8 + size + size % 2 if header.startswith(b"RIFF") and 0 < size < 0xFFFFFFFF else 0


def _matroska_block(header: bytes) -> int:
    if not header.startswith((_MATROSKA, _MATROSKA_SEGMENT)):
        return 0
    width = 9 - header[4].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(header[4 : 4 + width], "big") & unknown
    return 0 if size == unknown else 4 + width + size
