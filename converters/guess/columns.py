"""Whether files of the same form are columns of one episode, and what the columns of files are called."""

import posixpath
import re

from rolloutstore.ingest.clocks import Times
from rolloutstore.ingest.names import usual_role
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import UnsettledError
from rolloutstore.ingest.report import some

from ..read.cameras import camera_names
from ..read.groups import without_suffix, words_of
from ..read.values import unused
from .series import MOST_CAMERAS, Series, role_in_name, spread
from .times import run_together
from .words import CAMERA

MOST_COLUMNS = 256
_SPLIT = re.compile(r"(?i)(.*[_\-])?(train(ing)?|val(id|idation)?|test(ing)?|eval|dev|success|fail(ure|ed)?)([_\-].*)?")


def are_columns(rivals: list[Series], slot: int | None, others: list[Series]) -> bool:
    """Whether series of the same form are columns or cameras of the same episodes, and not episodes of their own.

    `slot` is the one in which they differ, if they were one series.
    """
    first, told = rivals[0], rivals[0].look.source.options.boundary_words
    runs = [series.runs() for series in rivals]
    keys = [key for key in runs[0] if all(key in own for own in runs)]
    is_number = slot is not None and first.is_number(slot)
    is_innermost = slot is not None and all(own < slot for own in first.open_slots)
    if 2 * len(keys) < len(runs[0]) or len(rivals) > (MOST_CAMERAS if is_number or first.media else MOST_COLUMNS):
        return False
    if "folder" in told and not first.media and (slot is None or first.is_in_file_name(slot)):
        return True
    if first.facts.is_complete or (slot is not None and all(map(_SPLIT.fullmatch, _names(rivals, slot)))):
        return False

    # What their times say. Logs that differ only in a number may be robots or environments that ran side by side.
    may_be_streams = not is_number or (slot is not None and first.follows_camera_word(slot))
    if may_be_streams and keys and "file" not in told:
        times = [
            [_times(series, own[key], others) for series, own in zip(rivals, runs, strict=True)]
            for key in spread(keys, 2)
        ]
        siblings = (
            other
            for other in others
            if other.is_timed and other not in rivals and other.runs().keys() == runs[0].keys()
        )
        has_sibling = times[0][0] is not None and any(
            own.times is not None and not own.is_like(first) for own in siblings
        )
        if all(run_together(own, has_sibling) for own in times):
            return True

    # What their names say.
    if slot is not None and is_number:
        are_cameras = bool(first.media) and first.follows_camera_word(slot)
        if are_cameras or not (first.media or is_innermost):  # the latter are runs or seeds, each with its episodes
            return are_cameras
    else:
        are_cameras = bool(first.media) and all(CAMERA.fullmatch(series.label) for series in rivals)
        have_other_roles = not first.media and len({role_in_name(series.label)[0] for series in rivals}) > 1
        if have_other_roles or (are_cameras and len(keys) > 1):
            return True

    # What their lengths say.
    lengths = []
    for key in spread(keys, 6):
        lengths.append([first.rows_of(runs[0][key])])
        for series, own in zip(rivals[1:], runs[1:], strict=True):
            lengths[-1].append(series.rows_of(own[key]))
            if abs(lengths[-1][-1] - lengths[-1][0]) > max(1, lengths[-1][0] // 10):
                return not is_number and len(keys) > 1 and _has_sibling(first, others)
    within = max(max(own) - min(own) for own in lengths)
    between = max(own[0] for own in lengths) - min(own[0] for own in lengths)
    do_vary_together = between > 2 * within and len(keys) > (2 if is_number else 1)
    have_other_forms = not is_number and len({series.facts.form for series in rivals}) > 1
    if are_cameras or have_other_forms or do_vary_together or _has_sibling(first, others):
        return True
    if is_number or within or len(rivals) > 4 or "file" in told or slot is None:
        return False
    if first.media and len(keys) > 1:
        return is_innermost
    if not (is_innermost or first.facts.is_bare or all(map(CAMERA.fullmatch, _names(rivals, slot)))):
        return False  # folders of tasks, whose episodes have a fixed length
    count, rows = len(runs[0]), lengths[0][0]
    raise UnsettledError(
        f"{first.look.source.root}: {some([series.first for series in rivals])} are alike and have {rows:,} rows each, "
        f"which is ambiguous. For {count:,} × {rows:,} steps with the columns of all, use "
        f"{option('boundaries', 'folder')}. For {count * len(rivals):,} episodes, one for each of them, use "
        f"{option('boundaries', 'file')}."
    )


def _times(series: Series, run: list[str], others: list[Series]) -> Times | None:
    """Its own, or those in a file beside it: one whose name begins with its own, or the only one in its folder."""
    if series.times is not None:
        return series.times_of(run)
    path = posixpath.dirname(run[0]) if series.has_steps else without_suffix(run[0])
    files = {name: other for other in others if other.has_only_times for name in other.files.values()}
    found = [name for name in files if re.match(rf"{re.escape(path)}(?![0-9A-Za-z])", name)]
    found = found or [name for name in files if posixpath.dirname(name) == posixpath.dirname(path)]
    return files[found[0]].times_of(found) if len(found) == 1 else None


def _names(rivals: list[Series], slot: int) -> list[str]:
    return [min(series.values[slot]) for series in rivals]


def _has_sibling(series: Series, others: list[Series]) -> bool:
    """Whether something of another form is there once for each of its runs, with as many rows."""
    runs = series.runs()
    key = next(iter(runs))
    for other in others:
        own = other.runs() if other.is_timed else {}
        if len(own) == len(runs) and key in own and abs(other.rows_of(own[key]) - series.rows_of(runs[key])) <= 1:
            return True
    return False


def column_names(members: list[Series], descriptions: list[Series]) -> dict[Series, str]:
    """A file of several columns gets "", since they have their own names. Any other gets a name from its path."""
    cameras = [series for series in members if series.media and series.is_timed]
    data = [series for series in members if series not in cameras]
    labels = {series: _distinct_label(series, data) for series in data}
    names: dict[Series, str] = {}
    for series in data:
        facts, role = series.facts, _role_of_file(series, labels)
        has_no_names = facts.is_bare or facts.kind in ("words", "unknown", "still") or facts.form == frozenset([""])
        has_twin = any(other is not series and other.facts.form == facts.form for other in data)
        if role and len(members) == 1 and (len(role) == 1 or usual_role(role) == "reward"):
            role = None  # as in a.npy, or traj_3_reward_12.5.npy
        if role and not facts.roles and series not in descriptions and (len(data) > 1 or facts.is_bare):
            names[series] = unused(role, names.values())
        elif has_twin or (has_no_names and len(members) > 1):
            names[series] = unused(labels[series] or "data", names.values())
        else:
            names[series] = ""
    taken = [name for name in names.values() if name]
    for series in data:
        if series.facts.table and not names[series] and not series.facts.is_bare:
            taken += series.facts.table.values
    has_observations = any("obs" in own.facts.roles or usual_role(names[own]) == "obs" for own in data)
    words = [[words_of(text) for text in without_suffix(series.template).split("/")] for series in cameras]
    names |= zip(cameras, camera_names(taken, has_observations, words) if cameras else (), strict=True)
    return {series: names[series] for series in members}


def _distinct_label(series: Series, data: list[Series]) -> str:
    """Files of the same name, such as `left/joints.csv` and `right/joints.csv`, get their folders' names too."""
    twin = next((other for other in data if other is not series and other.label == series.label), None)
    if twin is None:
        return series.label
    folders = [words_of(text) for text in series.template.split("/")[:-1] if text not in twin.template.split("/")]
    return "/".join(filter(None, [*folders, series.label]))


def _role_of_file(series: Series, labels: dict[Series, str]) -> str | None:
    """`expert_obs` is `obs` beside `expert_actions`, but not beside `left_obs`, and not alone."""
    role, rest = role_in_name(labels[series])
    rivals = [found for other in labels if other is not series and (found := role_in_name(labels[other]))[0]]
    is_among_others = any(words == rest for _, words in rivals) and all(other != role for other, _ in rivals)
    return role if not rest or is_among_others else None
