"""Decides what a run writes. The plan alone cuts the segments, so any workers give the same store."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rolloutstore.errors import ArgumentError, SourceError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.manifest import Manifest
from rolloutstore.format.schema import ELEMENT_NAMES, following_renames
from rolloutstore.ingest.align import Aligned, trimmed_rows_note
from rolloutstore.ingest.columns import COLUMN, NOTHING, Rules, check_option_names, fitted, settle
from rolloutstore.ingest.journal import Entry, Journal, fit_to_store, from_ranges, note_edits, to_ranges
from rolloutstore.ingest.names import TIME
from rolloutstore.ingest.options import Options, option
from rolloutstore.ingest.pictures import PICTURES_CHANGED
from rolloutstore.ingest.protocol import Part, UnsettledError
from rolloutstore.ingest.report import Notes, Problem, refusal, some
from rolloutstore.ingest.stored_form import StoredForm
from rolloutstore.ingest.survey import LOOSE_JPEG, Shapes, Survey, SurveyedPart, ValueFacts
from rolloutstore.messages import counted
from rolloutstore.writing.new_segment import SEGMENT_BYTES

_LEAST_SEGMENT_BYTES = 8 << 20
_LOSSY_RATIO, _VIDEO_RATIO = 16, 64
_RATE_SPREAD = 1.25  # between episodes that count as having one rate
_SEGMENTS_TO_SHARE = 32  # a small source is still cut this often, to keep many cores busy


class Selection(NamedTuple):
    """Some episodes of one part."""

    part: Part
    fingerprint: str
    episodes: list[int]


@dataclass(frozen=True)
class Plan:
    form: StoredForm
    segments: list[list[Selection]]
    segment_bytes: int
    episodes: int
    steps: int
    working_bytes: int
    alignment: str | None
    attrs: dict[str, Any]
    skipped: list[str]


def make_plan(found: Survey, journal: Journal, journals: list[Journal], manifest: Manifest | None, skip: bool) -> Plan:
    """Also settles the journal's recipe and rules, and queues the plan's episodes in it."""
    journal.recipe, journal.layouts = found.source.recipe, found.layouts
    options, is_new = found.source.options, not journal.rules
    wanted = {surveyed.part.name: _wanted(surveyed, journal, options) for surveyed in found.parts}
    counts = Counter(each.episodes[index] for each in found.parts for index in wanted[each.part.name])
    if short := sum(0 < shapes.length < options.min_length for each in found.parts for shapes in each.episodes):
        found.notes.leave_out(counted(short, "episode"), f"shorter than `min_length`, which is {options.min_length}")
    if counts:
        _settle_rules(found, counts, journal, journals, manifest)

    fitting, misfits = _sorted_by_fit(counts, journal.rules, options, has_episodes=not is_new)
    problems, episodes = list(found.problems), sum(counts[shapes] for shapes in fitting)
    for surveyed in found.parts:
        problems += _queue(surveyed, wanted[surveyed.part.name], misfits, journal, found)
    if problems and not (skip and (fitting or not is_new) and all(problem.is_damage for problem in problems)):
        raise refusal(problems, skip, has_good=not is_new or episodes >= len(problems))
    if is_new:
        _check_something_is_left(found, journal, bool(fitting))
    _note_rows(fitting, journal.rules, options, found.notes)
    if manifest:
        note_edits(journal.rules, manifest, found.notes)

    alignment = options.alignment or _alignment(fitting, journal.rules)
    attrs = _attrs(found, journal, manifest) if episodes else {}
    if is_new and manifest and manifest.next_id and len({manifest.alignment, alignment} - {None}) > 1:
        raise SourceError(
            f"{journal.source} is {alignment} and the store {manifest.alignment}, so a row would mean two "
            "things. Use another store, or set `alignment` if the source's is wrong."
        )
    if manifest and (is_new or found.notes.streams):
        _check_element_names(attrs.get(ELEMENT_NAMES), manifest.attrs.get(ELEMENT_NAMES), journal.source)

    form = StoredForm(found.source, journal.rules, journal.prefix)
    sizes = {shapes: working_bytes(form, shapes) for shapes in fitting}
    total = sum(size * counts[shapes] for shapes, size in sizes.items())
    begun = (manifest.conversion or {}).get("segment_bytes") if manifest and not is_new else None
    segment_bytes = begun or min(SEGMENT_BYTES, max(_LEAST_SEGMENT_BYTES, total // _SEGMENTS_TO_SHARE))
    segments = _segments(found.parts, journal, sizes, segment_bytes)
    steps = sum(aligned.steps * counts[shapes] for shapes, aligned in fitting.items())
    return Plan(form, segments, segment_bytes, episodes, steps, total, alignment, attrs, [own.text for own in problems])


def _attrs(found: Survey, journal: Journal, manifest: Manifest | None) -> dict[str, Any]:
    """One `fps` must hold for all episodes of a store."""
    names = {key: rule.name for key, rule in journal.rules.items() if rule.kind == COLUMN}
    attrs, clock = following_renames(found.notes.attrs, names), found.source.options.clock
    if not found.step_rates:
        return attrs
    attrs.pop("fps", None)  # a video's
    low, high = min(found.step_rates), max(found.step_rates)
    rates = f"{low:g} to {high:g}" if low < high else f"{low:g}"
    if manifest and manifest.next_id:
        fps = manifest.attrs.get("fps")
        if isinstance(fps, int | float) and not high / _RATE_SPREAD <= fps <= low * _RATE_SPREAD:
            raise SourceError(
                f"{journal.source} has new episodes of {rates} steps a second, and the store's `fps` is {fps:g}. Use "
                f"another store, or convert all anew with {option('clock', fps)}. To mix the rates all the same, "
                "call store.set_attrs(fps=None) first."
            )
    elif high > low * _RATE_SPREAD:
        found.notes.leave_out("`fps`", f"episodes have {rates} steps a second. {option('clock', high)} gives them one")
    else:
        attrs["fps"] = clock if isinstance(clock, float) and clock % 1 else found.notes.streams[TIME].rate
    return attrs


def _check_element_names(new: object, stored: object, source: str) -> None:
    """Two robots may have equally many joints."""
    if not (isinstance(new, Mapping) and isinstance(stored, Mapping)):
        return
    for key in (key for key in new if stored.get(key, new[key]) != new[key]):
        raise SourceError(
            f"{source}: {key!r} holds {new[key]!r:.200}, and in the store {stored[key]!r:.200}. Use another store. If "
            "they are the same in the same order, give the store these names with set_attrs(names=...)."
        )


def _wanted(surveyed: SurveyedPart, journal: Journal, options: Options) -> list[int]:
    entry = journal.entries.get(surveyed.part.name)
    held = set(from_ranges(entry.held)) - set(from_ranges(entry.short)) if entry else set()
    return [at for at, shapes in enumerate(surveyed.episodes) if at not in held and shapes.length >= options.min_length]


def _settle_rules(
    found: Survey, counts: Mapping[Shapes, int], journal: Journal, journals: list[Journal], manifest: Manifest | None
) -> None:
    options, is_new = found.source.options, not journal.rules
    journal.rules = settle(counts, journal.rules, options, found.notes)
    if is_new and not journal.has_inherited_options and not found.problems:
        keys = {key for shapes in counts for key in shapes.fields}
        check_option_names(options, journal.rules, sorted(keys | found.notes.names - {PICTURES_CHANGED}))
    if is_new and manifest and manifest.schema.columns:
        fit_to_store(journal, manifest, [other for other in journals if other is not journal])


def _sorted_by_fit(
    counts: Mapping[Shapes, int], rules: Rules, options: Options, has_episodes: bool
) -> tuple[dict[Shapes, Aligned], dict[Shapes, Problem]]:
    fitting, misfits = {}, {}
    for shapes in counts:
        try:
            fitting[shapes] = fitted(rules, shapes, options)
        except SourceError as error:
            misfits[shapes] = error
    # If other episodes fit, those that cannot be stored are the odd ones, and may be skipped.
    return fitting, {
        shapes: Problem(str(error), has_episodes or bool(fitting) or not isinstance(error, UnsettledError))
        for shapes, error in misfits.items()
    }


def _queue(
    surveyed: SurveyedPart, wanted: list[int], misfits: Mapping[Shapes, Problem], journal: Journal, found: Survey
) -> list[Problem]:
    name, count = surveyed.part.name, len(surveyed.episodes)
    bad = {index: misfits[surveyed.episodes[index]] for index in wanted if surveyed.episodes[index] in misfits}
    held, queued = to_ranges(set(range(count)) - set(wanted)), to_ranges(set(wanted) - set(bad))
    short = to_ranges(at for at, own in enumerate(surveyed.episodes) if own.length < found.source.options.min_length)
    journal.entries.pop(name, None)  # so that the entries are in the order of the queue
    journal.entries[name] = Entry(surveyed.fingerprint, count, held, queued, [], short)
    return [
        Problem(f"{found.source.place(name, surveyed.labels[index])}: {text}", is_damage)
        for index, (text, is_damage) in bad.items()
    ]


def _segments(
    parts: list[SurveyedPart], journal: Journal, sizes: Mapping[Shapes, int], segment_bytes: int
) -> list[list[Selection]]:
    segments: list[list[Selection]] = []
    room = 0
    for surveyed in parts:
        for index in from_ranges(journal.entries[surveyed.part.name].queued):
            size = sizes[surveyed.episodes[index]]
            if size > room:
                segments.append([])
                room = segment_bytes
            room -= size
            if not segments[-1] or segments[-1][-1].part is not surveyed.part:
                segments[-1].append(Selection(surveyed.part, surveyed.fingerprint, []))
            segments[-1][-1].episodes.append(index)
    return segments


def working_bytes(form: StoredForm, shapes: Shapes) -> int:
    """What an episode counts towards a segment: its raw bytes, but only the usual share of those for JPEG and video."""
    total, choice, fields = 0, CodecChoice(form.codecs), shapes.fields
    for key, rule in form.rules.items():
        if rule.kind == NOTHING:
            continue
        rows = shapes.length + rule.final + rule.history if rule.kind == COLUMN else 1
        size = rows * (rule.column.row_bytes + fields.get(key, ValueFacts()).ragged_bytes)
        if rule.kind == COLUMN and len(rule.shape) > 1 and key in fields:
            encoding, own = choice.encoding_for(rule.name, rule.column), fields[key].encoding
            is_kept = bool(own) and (encoding.keeps_loose_files if own == LOOSE_JPEG else encoding.automatic)
            if is_kept or encoding.codec.is_lossy:
                size //= _VIDEO_RATIO if own == "video" and is_kept else _LOSSY_RATIO
        total += size
    return max(1, total)


def _alignment(episodes: Mapping[Shapes, Aligned], rules: Rules) -> str | None:
    told = {shapes.alignment for shapes in episodes}
    if len(told) == 1 and None not in told:
        return told.pop()
    return "obs_first" if any(rule.role == "obs" and rule.final for rule in rules.values()) else None


def _check_something_is_left(found: Survey, journal: Journal, has_episodes: bool) -> None:
    options = found.source.options
    if not has_episodes:
        longest = max((shapes.length for each in found.parts for shapes in each.episodes), default=0)
        raise ArgumentError(f"`min_length` is {options.min_length}, and the longest episode has {longest} steps.")
    if not any(rule.kind == COLUMN for rule in journal.rules.values()):
        place = found.source.place(found.parts[0].part.name)
        raise SourceError(f"{place}: no column with a row for each step is left to store. Check `drop`.")
    has_pictures = PICTURES_CHANGED in found.notes.names or journal.has_inherited_options
    if (options.resize or options.gray or options.bgr) and not has_pictures:
        raise ArgumentError("`resize`, `gray` and `bgr` change pictures, but no column of this source holds any.")


def _note_rows(episodes: Mapping[Shapes, Aligned], rules: Rules, options: Options, notes: Notes) -> None:
    trimmed = {
        repr(key): None
        for shapes, aligned in episodes.items()
        for key, found in shapes.items
        if key in aligned.rows and (len(aligned.rows[key]) < found.shape[0] or found.history > rules[key].history)
    }
    if trimmed:
        notes.leave_out(f"some rows of {some(list(trimmed))}", trimmed_rows_note(options))
    if episodes and (final := [repr(key) for key, rule in rules.items() if rule.final]):
        notes.guess(f"{some(final)}: the row after the last step is kept as a final row")
