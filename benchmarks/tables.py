"""The results as Markdown."""

from collections.abc import Collection, Iterable

from benchmarks.catalog import CONTENDERS, ROWS, Entry, Options
from benchmarks.targets import RATE, TARGETS
from benchmarks.trial import Result


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def label(entry: Entry) -> str:
    return entry.name if entry.variant else CONTENDERS[entry.contender].label


def _table(heads: list[str], lines: Iterable[list[str]]) -> str:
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
    return _table(["work", "rolloutstore", "measured", "target", "result"], table)


def _spread(result: Result, key: str) -> str:
    values = [one[key] for one in result["rounds"]]
    return number(result[key]) + (f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else "")


def _options(options: Options) -> str:
    return ", ".join(value if name == "cores" else f"{name}={value}" for name, value in options.items())


def _reading(result: Result, cold: bool) -> list[str]:
    timings = [
        _spread(result, RATE),
        number(1000 * result["first_batch_seconds"]),
        f"{result['private_bytes'] / 1e6:,.0f}",
    ]
    files = [number(result["bytes"] / 1e6), number(result["conversion_seconds"])]
    return [*timings, *([] if cold else files), _options({**result["layout"]["best"], **result["mode"]["best"]})]


def _converting(result: Result) -> list[str]:
    sizes = [number(result[key] / 1e6) for key in ("raw_bytes", "bytes", "private_bytes")]
    return [_spread(result, "seconds"), f"{result['episodes']:,}", *sizes]


def row_table(results: Result, name: str) -> str:
    row, lines = ROWS[name], lines_of(results, name)
    heads = ["seconds", "files", "raw MB", "size MB", "memory MB"]
    if row.work:
        files = [] if row.cold else ["size MB", "conversion s"]
        heads = ["batches/s", "first batch ms", "memory MB", *files, "chosen"]
    table = []
    for entry in row.entries:
        result = lines.get(entry.name)
        if result is None or "error" in result:
            cells = ["not run" if result is None else f"failed: {result['error'][:200]}", *[""] * (len(heads) - 1)]
        else:
            cells = _reading(result, row.cold) if row.work else _converting(result)
        is_older = result is not None and result["run"] < max(line["run"] for line in lines.values())
        table.append([label(entry) + " (earlier run)" * is_older, *cells])
    return f"### {row.title}\n\n" + (_table([f"`{name}`", *heads], table) if lines else "Not measured.")


def settings_table() -> str:
    table = []
    for name, contender in CONTENDERS.items():
        tried = [
            _options(one) for choices in (contender.layouts, contender.modes) if len(choices) > 1 for one in choices
        ]
        table.append([contender.label, f"`{name}`", contender.settings, "; ".join(tried)])
    return _table(["contender", "name", "settings", "tried"], table)


def machine_text(results: Result) -> str:
    if "machine" not in results:
        return "Not measured."
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_gb']} GB, {machine['system']}. "
        f"{machine['kernel']}. Python {machine['python']}, {versions}."
    )


def sections(results: Result) -> dict[str, str]:
    return {
        "targets": targets_table(results),
        "machine": machine_text(results),
        "settings": settings_table(),
        "rows": "\n\n".join(row_table(results, name) for name in ROWS),
    }
