"""Bounds far above real data, which turn a runaway file into a quick refusal."""

from rolloutstore.errors import SourceError

MAX_DEPTH = 64
MAX_PIXELS = 64 << 20
FREE_BYTES = 1 << 30  # any file may decode to this much
LOADED_RATIO = 1_000  # past that, a file that is held in memory may grow this many times,
STREAMED_RATIO = 10_000  # and one that is read in slices this many


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SourceError(f"its content is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def check_decoded_size(decoded: int, stored: int, ratio: int = LOADED_RATIO) -> None:
    if decoded > max(FREE_BYTES, ratio * stored):
        raise SourceError(
            f"its {stored:,} bytes decode to {decoded:,} or more. The limit is {FREE_BYTES >> 30} GiB or "
            f"{ratio:,} times the file's size, whichever is more. Split it, or save it uncompressed."
        )
