"""Bounds far above real data, which turn a runaway file into a quick refusal."""

from dataclasses import dataclass

from rolloutstore.errors import SourceError

MAX_DEPTH = 64
MAX_PIXELS = 64 << 20
MAX_EPISODES = 1_000_000  # in one file
FREE_BYTES = 1 << 30  # any file may decode to this much
LOADED_RATIO = 1_000  # past that, a file that is held in memory may grow this many times,
STREAMED_RATIO = 10_000  # and one that is read in slices this many
ITEM_BYTES = 64  # about what a number or list costs as a Python object


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SourceError(f"its content is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def check_episode_count(count: int) -> None:
    if count > MAX_EPISODES:
        raise SourceError(
            f"it has {count:,} episodes or more. The limit is {MAX_EPISODES:,} in one file. Split it, or set "
            "`boundaries` if these are not its episodes."
        )


def check_decoded_size(decoded: int, stored: int, ratio: int = LOADED_RATIO) -> None:
    if decoded > max(FREE_BYTES, ratio * stored):
        raise SourceError(
            f"its {stored:,} bytes decode to {decoded:,} or more. The limit is {FREE_BYTES >> 30} GiB or "
            f"{ratio:,} times the file's size, whichever is more. Split it, or save it uncompressed."
        )


@dataclass
class Budget:
    """Adds up what is decoded from files of `stored` bytes."""

    stored: int = 0
    ratio: int = LOADED_RATIO
    spent: int = 0

    def spend(self, size: int) -> None:
        self.spent += size
        check_decoded_size(self.spent, self.stored, self.ratio)
