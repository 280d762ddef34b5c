"""`rs.convert`: lists a source, surveys it, plans, and writes."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from rolloutstore.api import open_store
from rolloutstore.arguments import whole_number
from rolloutstore.errors import ArgumentError, PathExistsError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.manifest import read_manifest
from rolloutstore.ingest.columns import VALUE
from rolloutstore.ingest.forecast import camera_advice, estimated_bytes
from rolloutstore.ingest.names import head_of, usual_role
from rolloutstore.ingest.options import NOT_GIVEN, Options, one_of
from rolloutstore.ingest.plan import Plan, make_plan
from rolloutstore.ingest.recipe import Recipe, read_recipe
from rolloutstore.ingest.report import Notes, Report, listed, section, summary
from rolloutstore.ingest.resume import Request, check_stored_parts, earlier_runs, open_source, parts_to_survey
from rolloutstore.ingest.source import Lister, source_path
from rolloutstore.ingest.survey import survey
from rolloutstore.ingest.write import Run
from rolloutstore.messages import warn
from rolloutstore.urls import store_root
from rolloutstore.workers import chosen_workers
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
    clock: str | float | None = NOT_GIVEN,
    sample: Mapping[str, str] | None = NOT_GIVEN,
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
        "folder" (its files are the columns of one episode), "jumps" (of the observations), "stacked"
        (episodes, steps, ...), "time_major" (steps, environments, ...) or "time_last" (..., steps).
    trim: cut columns of unequal length to the shortest. "start" cuts their first rows, so that their ends meet.
    clock: for streams with their own times, the stream whose samples are the steps, or the steps a second.
    sample: for a stream or column, which sample a step gets: "latest" (the default), "next", "nearest",
        "linear", or "hold" (the latest, and the stream's silence cuts no episode).
    resize: (height, width) for uint8 pictures, depth and labels, or a dict of sizes by column.
    gray: luma, for each column of pictures.
    bgr: the columns whose red and blue are swapped, True for all, or False for none. By default, those that
        the source says are.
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
    progress: False prints nothing, but still warns of episodes that are skipped or not downloaded.

    >>> store = rs.convert("datasets/carracing", "new.rollouts", progress=False)
    """
    arguments = locals()
    passed = {each.name: arguments[each.name] for each in fields(Options) if arguments[each.name] is not NOT_GIVEN}
    base = Recipe() if recipe is None else read_recipe(recipe)
    is_appended = one_of("append", append, (False, True))
    request = Request(base.with_options(passed), frozenset(passed), recipe is not None, is_appended)
    skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"
    if read is not None and not callable(read):
        raise ArgumentError(f"read must be a function of a file's path, not {read!r:.60}.")
    count = None if workers is None else whole_number("workers", workers, 1)
    path, root = source_path(src), store_root(dst)

    def say(text: object) -> None:
        if progress:
            print(text, flush=True)

    with ExitStack() as cleanup:
        pool = cleanup.enter_context(chosen_workers(count, executor, scheduler))
        lister = Lister(path, root, cleanup, read, root.parent if pool.executor and root.parent.is_dir() else None)
        manifest, journals = earlier_runs(root)
        journal, listing = open_source(lister, request, manifest, journals)
        if journal.entries and request.recipe.options == Options() and listing.source.options != Options():
            say("Going on with the options that the store has recorded.")

        found = survey(listing, parts_to_survey(listing, journal), journal.earlier, pool, progress)
        check_stored_parts(lister, found, journal, pool)
        _save(found.source.recipe, save_recipe)  # also if a refusal follows, since an edit may settle that
        plan = make_plan(found, journal, journals, manifest, skip)
        report = _report(plan, found.notes, listing.size, skip, dry_run, progress)
        _save(report.recipe, save_recipe)
        say(report)
        if dry_run:
            return report

        if plan.segments and not progress:
            CodecChoice(plan.form.codecs).list_lossy(plan.form.columns)
        journal.source, journal.skipped = str(path), list(plan.skipped)
        if plan.segments:
            journal.left_out = list(dict.fromkeys([*journal.left_out, *report.left_out]))
        is_ours = not root.exists() and pool.executor is None  # a cluster may still be writing into it
        manifest = manifest or create_store(root, conversion={"finished": False, "done": 0})
        run = Run(root, manifest, journal, journals, plan)
        try:
            run.write(pool, skip, progress)
        except Exception as error:
            if is_ours and not isinstance(error, PathExistsError) and not read_manifest(root).segments:
                shutil.rmtree(root, ignore_errors=True)
            raise

    store, late = open_store(root), journal.skipped[len(plan.skipped) :]
    result = summary(len(store), store.num_steps, run.added, listing.size, folder_bytes(root))
    say("\n".join([*section("Skipped while writing", late, len(late)), result]))
    lost = [text for text, is_data in found.notes.left_out.items() if is_data and run.added]
    for verb, lines in (("skipped", journal.skipped), ("left out", lost)):
        if lines and not progress:  # or else the report has said it
            warn(f"The conversion {verb}:\n{listed(lines)}")
    return store


def _save(recipe: Recipe, path: str | os.PathLike[str] | None) -> None:
    if path is not None:
        try:
            Path(path).expanduser().write_text(str(recipe), "utf-8")
        except OSError as error:
            raise ArgumentError(f"The recipe cannot be saved ({error}). Choose another path.") from error


def _report(plan: Plan, notes: Notes, source_bytes: int, skip: bool, dry_run: bool, progress: bool) -> Report:
    source, rules = plan.form.source, plan.form.rules
    heads = {head_of(key): rule.role for key, rule in rules.items()}
    roles = {head: role for head, role in heads.items() if role and role == usual_role(head)}
    if plan.alignment and not source.options.alignment:
        notes.guess(f"the alignment is {plan.alignment!r}")
    return Report(
        episodes=plan.episodes,
        steps=plan.steps,
        columns={name: str(column) for name, column in plan.form.columns.items()},
        per_episode={rule.name: str(rule.column) for rule in rules.values() if rule.kind == VALUE},
        alignment=plan.alignment,
        guesses=list(notes.guesses),
        left_out=list(notes.left_out),
        skipped=plan.skipped,
        source_bytes=source_bytes,
        estimated_bytes=estimated_bytes(plan, skip) if dry_run else None,
        recipe=replace(source.recipe, roles=roles, options=replace(source.options, alignment=plan.alignment)),
        streams=notes.stream_lines(),
        cameras=camera_advice(plan) if dry_run or progress else [],
    )
