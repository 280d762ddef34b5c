"""The results as Markdown."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from benchmarks.catalog import CONTENDERS, KEYFRAME, PRODUCT, ROWS, Entry, Options
from benchmarks.suites import SUITES, Figure
from benchmarks.targets import RATE, TARGETS
from benchmarks.trial import Result


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def label(entry: Entry) -> str:
    return entry.name if entry.variant else CONTENDERS[entry.contender].label


def markdown(heads: list[str], lines: Iterable[list[str]]) -> str:
    cells = [heads, ["---"] * len(heads), *lines]
    return "\n".join("| " + " | ".join(" ".join(c.replace("|", "\\|").split()) for c in line) + " |" for line in cells)


def lines_of(results: Result, row: str) -> dict[str, Result]:
    return results["rows"].get(row, {})


def targets_table(results: Result, rows: Collection[str] = ROWS) -> str:
    table, last = [], None
    for target in (target for target in TARGETS if target.row in rows):
        lines = lines_of(results, target.row)
        value = target.measured(lines)
        bound = "" if target.bound is None else f"{'≤' if target.at_most else '≥'} {target.bound:g}{target.unit}"
        title, last = "" if target.row == last else ROWS[target.row].title, target.row
        table.append(
            [title, target.what, "" if value is None else number(value) + target.unit, bound, target.verdict(lines)]
        )
    return markdown(["work", "rolloutstore", "measured", "target", "result"], table)


def _spread(result: Result, key: str) -> str:
    values = [one[key] for one in result["rounds"]]
    return number(result[key]) + (f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else "")


def _options(options: Options) -> str:
    return ", ".join(value if name == "cores" else f"{name}={value}" for name, value in options.items())


def _reading(result: Result) -> list[str]:
    timings = [
        _spread(result, RATE),
        number(1000 * result["first_batch_seconds"]),
        f"{result['private_bytes'] / 1e6:,.0f}",
    ]
    return [*timings, number(result["bytes"] / 1e6), _options({**result["layout"]["best"], **result["mode"]["best"]})]


def _converting(result: Result) -> list[str]:
    sizes = [number(result[key] / 1e6) for key in ("raw_bytes", "bytes", "private_bytes")]
    return [_spread(result, "seconds"), f"{result['episodes']:,}", *sizes]


def row_table(results: Result, name: str) -> str:
    row, lines = ROWS[name], lines_of(results, name)
    heads = ["seconds", "files", "raw MB", "size MB", "memory MB"]
    if row.work:
        heads = ["batches/s", "first batch ms", "memory MB", "size MB", "chosen"]
    table = []
    for entry in row.entries:
        result = lines.get(entry.name)
        if result is None or "error" in result:
            cells = ["not run" if result is None else f"failed: {result['error'][:200]}", *[""] * (len(heads) - 1)]
        else:
            cells = _reading(result) if row.work else _converting(result)
        is_older = result is not None and result["run"] < max(line["run"] for line in lines.values())
        table.append([label(entry) + " (earlier run)" * is_older, *cells])
    return markdown([f"{row.title} (`{name}`)", *heads], table) if lines else f"{row.title}: not measured."


def settings_table() -> str:
    table = []
    for name, contender in CONTENDERS.items():
        tried = [
            _options(one) for choices in (contender.layouts, contender.modes) if len(choices) > 1 for one in choices
        ]
        table.append([contender.label, f"`{name}`", contender.settings, "; ".join(tried)])
    return markdown(["contender", "name", "settings", "tried"], table)


def machine_text(results: Result) -> str:
    if "machine" not in results:
        return "Not measured."
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_gb']} GB, {machine['system']}. "
        f"{machine['kernel']}. Python {machine['python']}, {versions}."
    )


def _figure(results: Result, row: str, name: str, key: str = RATE) -> Any:
    return lines_of(results, row).get(name, {}).get(key)


def _over(figure: float | None, other: float | None) -> str:
    return f"{number(figure / other)}×" if figure and other else ""


def summary_table(results: Result, rows: Iterable[str]) -> str:
    """Our two codecs against the fastest peer of the same run that reads raw data, and the fastest that decodes."""
    table = []
    for row in rows:
        lines = {name: line for name, line in lines_of(results, row).items() if RATE in line}
        ours = [lines.pop(name, {}) for name in (PRODUCT, KEYFRAME)]
        peers = [entry for entry in ROWS[row].entries if entry.name in lines]
        peers = [entry for entry in peers if lines[entry.name]["run"] == ours[0].get("run")]
        peers.sort(key=lambda entry: -lines[entry.name][RATE])
        cells = [f"{ROWS[row].title} (`{row}`)", *(number(line[RATE]) if line else "" for line in ours)]
        for wanted in (False, True):
            best = next((entry for entry in peers if decodes(entry, lines[entry.name]) == wanted), None)
            ratios = best and " / ".join(_over(line[RATE], lines[best.name][RATE]) for line in ours if line)
            cells.append(f"{ratios} {label(best)}" if best else "")
        table.append(cells)
    heads = ["work", "default", "keyframe", "against raw data", "against compressed data"]
    width = 5 if any(cells[-1] for cells in table) else 4
    return markdown(heads[:width], (cells[:width] for cells in table))


def decodes(entry: Entry, result: Result) -> bool:
    """Whether a contender reads compressed data for each batch."""
    return result["raw_bytes"] > 1.5 * result["bytes"] and entry.contender not in ("ram", "cpprb")


def sizes_table(results: Result) -> str:
    table = []
    for row in ("carracing", "atari", "dmcontrol", "crafter", "photo"):
        raw = _figure(results, row, PRODUCT, "raw_bytes")
        sizes = [_over(raw, _figure(results, row, name, "bytes")) for name in (PRODUCT, KEYFRAME)]
        table.append([ROWS[row].title.rsplit(maxsplit=1)[0].rstrip(","), *sizes])
    return markdown(["smaller than raw", "default", "keyframe"], table)


def peers_table(results: Result, rows: Sequence[str]) -> str:
    """Batches a second, with a line for each peer and a column for each row."""
    names = dict.fromkeys(entry.name for row in rows for entry in ROWS[row].entries[2:])
    table = [
        [CONTENDERS[name].label, *(number(r) if (r := _figure(results, row, name)) else "" for row in rows)]
        for name in names
    ]
    return markdown(["batches a second", *(f"`{row}`" for row in rows)], table)


def suite_table(results: Result, name: str, *, with_targets: bool = False) -> str:
    table = []
    for figure in (Figure(**each) for each in results["suites"].get(name, ())):
        against = (
            ["", ""]
            if figure.theirs is None
            else [f"{number(figure.theirs)}, {figure.peer}", f"{number(figure.value)}×"]
        )
        verdict = ""
        if figure.target is not None:
            is_met = figure.value <= figure.target if figure.at_most else figure.value >= figure.target
            verdict = f"{'≤' if figure.at_most else '≥'} {figure.target:g}: {'met' if is_met else '**missed**'}"
        table.append([figure.work, f"{number(figure.ours)} {figure.unit}", *against, verdict])
    heads = [f"work (`{name}`)", "rolloutstore", "against", "ratio", "target"]
    shown = [i for i in range(4 + with_targets) if any(line[i] for line in table)]
    return (
        markdown([heads[i] for i in shown], ([line[i] for i in shown] for line in table)) if table else "Not measured."
    )


def report(results: Result) -> str:
    """Everything that a run measured."""
    rows = [row_table(results, name) for name in ROWS]
    others = [suite_table(results, name, with_targets=True) for name in SUITES]
    return "\n\n".join([machine_text(results), targets_table(results), *rows, *others])


def sections(results: Result) -> dict[str, str]:
    """What docs/performance.md shows."""
    short = [
        name
        for name, row in ROWS.items()
        if row.work and row.work.length <= 4 and KEYFRAME in (e.name for e in row.entries)
    ]
    reading = [name for name, row in ROWS.items() if row.work and name not in (*short, "scale")]
    return {
        "windows": summary_table(results, reading),
        "short": summary_table(results, short),
        "sizes": sizes_table(results),
        "peers": peers_table(results, ["carracing"]),
        "buffers": peers_table(results, [name for name in short if len(ROWS[name].entries) > 3]),
        "scale": row_table(results, "scale"),
        "convert": row_table(results, "convert"),
        "machine": machine_text(results),
        "settings": settings_table(),
        **{name: suite_table(results, name) for name in SUITES},
    }
