"""Finds the bag files that a recorder has split one recording into."""

import posixpath
from contextlib import suppress
from dataclasses import replace

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import name_pattern, numbers_in
from rolloutstore.ingest.protocol import Part
from rolloutstore.ingest.rows import blaming
from rolloutstore.ingest.source import Source

from ..containers import bags
from ..read.groups import PartFiles, without_suffix

_LONGEST_PAUSE = 250_000_000  # nanoseconds from the end of one file to the start of the next


def with_splits_joined(parts: list[Part], source: Source) -> list[Part]:
    """`parts` are in natural order."""
    joined: list[Part] = []
    for part in parts:
        before, name = _bag_files(joined[-1]) if joined else (), _bag_files(part)
        if before and name and _continues(before[-1], name[0], source):
            first, detail = joined[-1], joined[-1].detail
            members = [
                own._replace(files={"": before + name}) if own.first == before[0] else own for own in detail.members
            ]
            joined[-1] = replace(first, files=first.files + name, detail=replace(detail, members=tuple(members)))
        else:
            joined.append(part)
    return joined


def _bag_files(part: Part) -> tuple[str, ...]:
    members = part.detail.members if isinstance(part.detail, PartFiles) else ()
    return next((member.files.get("", ()) for member in members if bags.is_bag(member.first)), ())


def _continues(earlier: str, later: str, source: Source) -> bool:
    """ROS 2 lists a bag's files. Otherwise the next has the next number, and begins as the one before it ends."""
    folder = posixpath.dirname(earlier)
    if folder != posixpath.dirname(later) or name_pattern(earlier) != name_pattern(later):
        return False
    if listed := bags.listed_files(source.path_of(posixpath.join(folder, bags.METADATA))):
        return {posixpath.basename(earlier), posixpath.basename(later)} <= set(listed)
    one, other = (numbers_in(without_suffix(posixpath.basename(name)))[-1:] for name in (earlier, later))
    if "file" in source.options.boundary_words or not one or other != [one[0] + 1]:
        return False
    with suppress(SourceError), blaming(earlier):  # reading it meets the fault too
        ours, theirs = (bags.open_bag(source.path_of(name)).received_times() for name in (earlier, later))
        return bool(ours and theirs) and min(ours) < min(theirs) and abs(min(theirs) - max(ours)) < _LONGEST_PAUSE
    return False
