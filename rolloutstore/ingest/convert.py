"""`rs.convert`: lists a source, settles its recipe, plans, and writes."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from rolloutstore.api import Store, open_store
from rolloutstore.arguments import whole_number
from rolloutstore.errors import ArgumentError, PathExistsError, RolloutStoreWarning
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.manifest import read_manifest
from rolloutstore.ingest.cameras import camera_advice
from rolloutstore.ingest.contract import COLUMN, VALUE
from rolloutstore.ingest.destination import Asked, earlier_runs, open_source, pending_units
from rolloutstore.ingest.estimate import estimated_bytes
from rolloutstore.ingest.execute import Run
from rolloutstore.ingest.findings import gather, relative
from rolloutstore.ingest.fitting import note_edits
from rolloutstore.ingest.names import usual_role
from rolloutstore.ingest.options import NOT_GIVEN, Options, checked_options, one_of
from rolloutstore.ingest.plan import make_plan
from rolloutstore.ingest.recipe import Recipe, read_recipe
from rolloutstore.ingest.registry import Lister, source_path
from rolloutstore.ingest.report import Notes, Report, listed, section, summary
from rolloutstore.ingest.workers import Workers, chosen_workers
from rolloutstore.urls import store_root
from rolloutstore.writing.transaction import create_store


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = NOT_GIVEN,
    drop: str | Iterable[str] | None = NOT_GIVEN,
    dtypes: Mapping[str, DTypeLike] | None = NOT_GIVEN,
    per_episode: str | Iterable[str] | None = NOT_GIVEN,
    boundaries: int | str | Iterable[str] | None = NOT_GIVEN,
    trim: bool | str = NOT_GIVEN,
    resize: int | tuple[int, int] | Mapping[str, int | tuple[int, int]] | None = NOT_GIVEN,
    gray: bool = NOT_GIVEN,
    bgr: bool | str | Iterable[str] | None = NOT_GIVEN,
    min_length: int = NOT_GIVEN,
    files: str | Iterable[str] | None = NOT_GIVEN,
    frames: str | os.PathLike[str] | None = NOT_GIVEN,
    encoding: str | None = NOT_GIVEN,
    alignment: str | None = NOT_GIVEN,
    codec: str | Mapping[str, str] = NOT_GIVEN,
    read: Callable[[Path], Any] | None = None,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    save_recipe: str | os.PathLike[str] | None = None,
    append: bool = False,
    on_error: str = "raise",
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> Any:
    """Converts the file or folder `src` into a store at `dst`, and returns the opened `Store`.

    The same call resumes an interrupted run, and later appends the files that are new. The source is only
    read. Names may be the source's own or the usual ones, and a group's name stands for all in it.

    rename, drop, dtypes: change a column's name, leave it out, or cast it. A cast that overflows raises.
    per_episode: arrays that are one value for their episode, though they look like step columns.
    boundaries: the column or columns that cut episodes, a fixed number of steps, "file" (never cut),
        "stacked" (episodes, steps, ...) or "time_major" (steps, environments, ...).
    trim: cut columns of unequal length to the shortest. "start" cuts their first rows, so that their ends meet.
    resize: (height, width) for uint8 pictures, depth and labels, or a dict of sizes by column.
    gray: luma, for each column of pictures.
    bgr: the columns whose red and blue are swapped, or True for all.
    min_length: leave out shorter episodes.
    files: glob patterns of the files to read.
    frames: the folder of frames or GIFs, where it is not inside `src`.
    encoding: of text files.
    alignment: "obs_first" or "action_first", where the layout does not tell.
    codec: a codec's name, or a dict from a column or group to one.
    read: a function of a file's path that yields a dict of arrays for each episode.
    recipe, save_recipe: a TOML file to take every decision from, and one to write them to. An option that is
        passed overrides the recipe, whatever its value.
    append: add this source to a store that has other episodes.
    on_error: "skip" goes on past bad files and lists them.
    workers, executor, scheduler: run on this many cores (default: all), on any `concurrent.futures.Executor`,
        or on the Dask cluster at this address. The store is the same.
    dry_run: write nothing, and return a report of episodes, columns, guesses, recipe and estimated size instead.
    progress: False prints nothing, but still warns of data that is left out.

    >>> store = rs.convert("datasets/carracing", "new.rollouts", progress=False)
    """
    arguments = locals()
    given = {each.name: arguments[each.name] for each in fields(Options) if arguments[each.name] is not NOT_GIVEN}
    base = Recipe() if recipe is None else read_recipe(recipe)
    options = checked_options(base.options.to_json() | given)
    is_appended = one_of("append", append, (False, True))
    asked = Asked(replace(base, options=options), recipe is not None, is_appended, frozenset(given))
    skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"
    if read is not None and not callable(read):
        raise ArgumentError(f"read must be a function of a file's path, not {read!r:.60}.")
    path, root = source_path(src), store_root(dst)
    with ExitStack() as cleanup:
        count = None if workers is None else whole_number("workers", workers, 1)
        pool = cleanup.enter_context(chosen_workers(count, executor, scheduler))
        function = cleanup.enter_context(pool.carrying(read)) if read else None
        lister = Lister(path, root, cleanup, function, root.parent if pool.executor and root.parent.is_dir() else None)
        saved = None if save_recipe is None else Path(save_recipe).expanduser()
        return _convert(lister, asked, pool, _Manner(skip, dry_run, progress, saved))


@dataclass(frozen=True)
class _Manner:
    skip: bool
    dry_run: bool
    progress: bool
    recipe_path: Path | None

    def say(self, text: object) -> None:
        if self.progress:
            print(text, flush=True)

    def save(self, recipe: Recipe) -> None:
        if self.recipe_path:
            try:
                self.recipe_path.write_text(str(recipe), "utf-8", "backslashreplace")
            except OSError as error:
                raise ArgumentError(f"The recipe cannot be saved ({error}). Choose another path.") from error

    def warn(self, title: str, lines: list[str]) -> None:
        if lines and not self.progress:
            warnings.warn(f"{title}:\n{listed(lines)}", RolloutStoreWarning, stacklevel=4)


def _convert(lister: Lister, asked: Asked, workers: Workers, manner: _Manner) -> Store | Report:
    path, root = lister.path, lister.destination
    manifest, journals = earlier_runs(root)
    journal, source, listing = open_source(lister, asked, manifest, journals)
    is_first, notes = (
        not journal.entries,
        Notes(dict.fromkeys(listing.guesses), dict(listing.doubts), dict(listing.left_out)),
    )
    if source.options != asked.recipe.options:
        manner.say("Going on with the options that the store has recorded.")
    units = pending_units(root, path, source, listing, journal, workers)
    findings = gather(source, listing, units, journal, workers, notes, manner.progress)
    source = replace(source, recipe=findings.recipe)
    manner.save(source.recipe)  # also where a refusal follows, since an edit may settle that
    loose = [p for p in listing.loose if p not in findings.used and os.path.dirname(p) not in findings.used]
    notes.leave_files([relative(p, source.root) for p in loose if is_first], "no rows belong to these frames")
    # A log given by itself is listed without the frames that it names.
    size = listing.size + sum(
        folder_bytes(Path(used)) for used in findings.used if source.root != path and not source.options.frames
    )
    plan = make_plan(source, findings, journal, journals, manifest, notes, manner.skip)
    if manifest:
        note_edits(journal.contract, manifest, notes)
    if plan.alignment and not source.options.alignment:
        notes.guess(f"the alignment is {plan.alignment!r}")
    heads = {key.partition("/")[0]: rule.role for key, rule in journal.contract.rules.items()}
    roles = {head: role for head, role in heads.items() if role and role == usual_role(head)}
    journal.recipe = replace(source.recipe, roles=roles)
    shown = replace(journal.recipe, options=replace(source.options, alignment=plan.alignment))
    manner.save(shown)
    report = Report(
        plan.episodes,
        plan.steps,
        journal.contract.described(COLUMN),
        journal.contract.described(VALUE),
        plan.alignment,
        [] if journal.is_recipe_given and not findings.has_inferred else [*notes.guesses, *notes.doubts],
        list(notes.left_out),
        list(notes.skipped),
        size,
        estimated_bytes(source, journal.contract, plan, manner.skip) if manner.dry_run else None,
        list(notes.doubts),
        shown,
        camera_advice(source, journal.contract, plan) if manner.dry_run or manner.progress else [],
    )
    manner.say(report)
    if manner.dry_run:
        return report
    if plan.segments and not manner.progress:
        CodecChoice(journal.contract.codecs(source.options.codec)).list_lossy(journal.contract.columns())
    journal.source, journal.rank, journal.skipped = str(path), findings.rank, list(notes.skipped)
    if plan.segments:
        journal.guesses = list(dict.fromkeys([*journal.guesses, *notes.guesses]))
        journal.doubts = list(dict.fromkeys([*journal.doubts, *notes.doubts]))
        journal.left_out = list(dict.fromkeys([*journal.left_out, *notes.left_out]))
        journal.outlines = sorted({*journal.outlines, *(found.outline for _, found in findings.data)} - {""})
    is_ours = not root.exists() and workers.executor is None  # a cluster may still be writing into it
    manifest = manifest or create_store(root, conversion={"finished": False, "done": 0})
    run = Run(root, manifest, journal, journals, plan)
    try:
        run.write(source, workers, manner.skip, manner.progress)
    except Exception as error:
        if is_ours and not isinstance(error, PathExistsError) and not read_manifest(root).segments:
            shutil.rmtree(root, ignore_errors=True)
        raise
    store = open_store(root)
    lines = section("Skipped", journal.skipped, len(journal.skipped)) if journal.skipped != report.skipped else []
    manner.say("\n".join([*lines, summary(len(store), store.num_steps, run.added, size, folder_bytes(root))]))
    manner.warn("The conversion skipped", journal.skipped)
    manner.warn("The conversion left out", [text for text, is_data in notes.left_out.items() if is_data and run.added])
    return store
