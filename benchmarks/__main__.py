"""Times rolloutstore beside its peers. Linux only. docs/performance.md has the method."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import chart, results, suites, tables, trial
from benchmarks.bench import Bench
from benchmarks.catalog import CONTENDERS, KEYFRAME, PRODUCT, ROWS
from benchmarks.sets import CACHE, FULL, QUICK, DataSets
from benchmarks.targets import TARGETS


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="Afterwards, `python -m benchmarks.publish` rewrites the tables and the chart in docs/.",
    )
    names = {"nargs": "+", "metavar": "NAME"}
    everything = [*ROWS, *suites.SUITES]
    parser.add_argument("--only", choices=everything, default=everything, help="of: %(choices)s", **names)
    parser.add_argument("--contenders", choices=CONTENDERS, default=CONTENDERS, help="of: %(choices)s", **names)
    parser.add_argument("--frames", type=Path, metavar="DIR", help="use DIR/carracing, atari, dmcontrol and crafter")
    parser.add_argument("--videos", type=Path, nargs="+", default=[], metavar="FILE", help="of real cameras")
    parser.add_argument("--lerobot", type=lambda text: Path(text).resolve(), metavar="DIR", help="its environment")
    parser.add_argument(
        "--rebuild",
        nargs="*",
        metavar="NAME",
        choices=["all", *(name for name, contender in CONTENDERS.items() if not contender.files_of)],
        help="convert and tune again: alone, rolloutstore's stores; or the named contenders; or all",
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", help="turns that each takes (3)")
    parser.add_argument("--quick", action="store_true", help="tiny data and timings, only to see that all works")
    parser.add_argument("--cache", type=Path, default=CACHE, metavar="DIR", help="on a local disk with 25 GB free")
    parser.add_argument("--output", type=Path, metavar="JSON", help="merge into this, not benchmarks/results.json")
    arguments = parser.parse_args()
    if arguments.frames and not arguments.frames.is_dir():
        parser.error(f"--frames: {arguments.frames} is not a folder")
    return arguments


def main() -> None:
    arguments = _arguments()
    scale, cache = QUICK if arguments.quick else FULL, arguments.cache.resolve()
    reports = cache / scale.name
    file = arguments.output or (reports / "results.json" if arguments.quick else results.PUBLISHED)
    rows = [name for name in arguments.only if name in ROWS]
    chosen = {name: [e for e in ROWS[name].entries if e.contender in arguments.contenders] for name in rows}
    chosen = {name: entries for name, entries in chosen.items() if entries}
    if rows and not chosen:
        sys.exit("None of these contenders runs in these rows.")
    # Lance cannot be forked once it is imported.
    contenders = {entry.contender for entries in chosen.values() for entry in entries} - {"lance"}
    trial.preload([CONTENDERS[name].module for name in sorted(contenders)])
    rebuild = [] if arguments.rebuild is None else arguments.rebuild or [PRODUCT, KEYFRAME]
    bench, measured = Bench(DataSets(scale, arguments.frames, cache), scale, rebuild), results.start(file, scale.name)
    failed = []
    for name, entries in chosen.items():
        began = time.monotonic()
        lines = bench.run(ROWS[name], entries, arguments.rounds or scale.rounds)
        results.merge(measured, file, name, lines)
        failed += [f"{name}: {entry}" for entry, result in lines.items() if "error" in result]
        print(f"{tables.row_table(measured, name)}\n\n({time.monotonic() - began:.0f} s)\n", flush=True)
    frames, videos = arguments.frames and arguments.frames.resolve(), [video.resolve() for video in arguments.videos]
    for name in (name for name in arguments.only if name not in ROWS):
        figures = suites.run(name, suites.Setup(scale, cache, frames, videos, arguments.lerobot))
        results.set_suite(measured, file, name, figures or [])
        failed += [name] * (figures is None)
        print(tables.suite_table(measured, name, with_targets=True), end="\n\n", flush=True)
    if any(target.row in chosen for target in TARGETS):
        print(tables.targets_table(measured, chosen), end="\n\n")
    reports.mkdir(parents=True, exist_ok=True)
    (reports / "results.md").write_text(tables.report(measured) + "\n")
    chart.draw(measured, reports / "results.png")
    print(f"Wrote {file}, {reports / 'results.md'} and {reports / 'results.png'}.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
