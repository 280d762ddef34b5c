"""Puts a folder's files into the page cache, or takes them out."""

import os
from pathlib import Path

from benchmarks.data import files_under
from benchmarks.trial import TrialError


def load(folder: Path) -> None:
    buffer = bytearray(1 << 22)
    for name in files_under(folder):
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def drop(folder: Path) -> None:
    """Only works on clean pages that nothing maps, so it looks whether the largest file's really went."""
    names = list(files_under(folder))
    for name in names:
        _forget(name)
    largest = max(names, key=os.path.getsize)
    before = _bytes_from_disk()
    with open(largest, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), 1, os.path.getsize(largest) // 2)
    if _bytes_from_disk() == before:
        raise TrialError("its pages could not be dropped: the cache folder must be on a local disk")
    _forget(largest)


def _forget(name: str) -> None:
    descriptor = os.open(name, os.O_RDONLY)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def _bytes_from_disk() -> int:
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])
