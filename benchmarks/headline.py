"""The few ratios that the README shows, as a table and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure as Chart

from benchmarks.catalog import KEYFRAME, PRODUCT, SIMULATORS
from benchmarks.suites import Figure
from benchmarks.tables import lines_of, markdown
from benchmarks.targets import RATE
from benchmarks.trial import Result

_SIZES = ("224×224", "480×640")
_COLOURS = ("#d9480f", "#4c6f94", "#8a9a5b")


class Line(NamedTuple):
    work: str
    peer: str
    ratios: dict[str, float]  # by data set


def simulator_lines(results: Result) -> Iterator[Line]:
    def ratios(suffix: str, ours: str, *peers: str) -> dict[str, float]:
        rows = {title: lines_of(results, name + suffix) for name, title in SIMULATORS.items()}
        return {title: row[ours][RATE] / max(row[peer][RATE] for peer in peers) for title, row in rows.items()}

    yield Line("Long windows", "a raw memory map", ratios("", PRODUCT, "memmap", "memmap-1"))
    yield Line("Long windows", "TensorStore", ratios("", PRODUCT, "tensorstore", "tensorstore-rs"))
    yield Line("Single frames, with `keyframe`", "raw arrays in RAM", ratios("-1", KEYFRAME, "np.take", "memmap-take"))


def camera_lines(results: Result) -> Iterator[Line]:
    def ratios(suite: str, work: str) -> dict[str, float]:
        figures = [Figure(**each) for each in results["suites"][suite]]
        return {size: next(f.value for f in figures if f.work.startswith(f"{size}, {work}")) for size in _SIZES}

    for title, suite, work in (
        ("Two frames and 16 actions", "cameras", "2 frames"),
        ("One augmented frame", "cameras", "augmented"),
        ("Two frames in LeRobot's DataLoader", "trainer", "2 frames"),
    ):
        for epochs in ("first epoch", "later epochs"):
            yield Line(f"{title}, {epochs}", "LeRobot 0.7.1", ratios(suite, f"{work}: {epochs}"))


def _times(ratio: float) -> str:
    return f"{ratio:.{(ratio < 10) + (ratio < 1)}f}×"


def _groups(results: Result) -> dict[str, list[Line]]:
    return {"Simulator frames": list(simulator_lines(results)), "Camera frames": list(camera_lines(results))}


def tables(results: Result) -> str:
    return "\n\n".join(
        markdown(
            [title, "against", *lines[0].ratios],
            ([line.work, line.peer, *map(_times, line.ratios.values())] for line in lines),
        )
        for title, lines in _groups(results).items()
    )


def draw(results: Result, file: Path) -> None:
    groups, chart = _groups(results), Chart(figsize=(9, 6.5), layout="constrained")
    panels = chart.subplots(2, sharex=True, height_ratios=[len(g) * len(g[0].ratios) for g in groups.values()])
    for axes, (title, lines) in zip(panels, groups.items(), strict=True):
        names = list(lines[0].ratios)
        for number, name in enumerate(names):
            places = [place + 0.8 * ((number + 0.5) / len(names) - 0.5) for place in range(len(lines))]
            ratios = [line.ratios[name] for line in lines]
            bars = axes.barh(places, [r - 1 for r in ratios], 0.8 / len(names), 1, color=_COLOURS[number], label=name)
            axes.bar_label(bars, list(map(_times, ratios)), padding=3, fontsize=8)
        labels = [f"{line.work}\nagainst {line.peer}".replace("`", "") for line in lines]
        axes.set_yticks(range(len(lines)), labels, fontsize=9)
        axes.set(xscale="log", xlim=(0.2, 100), ylim=(len(lines) - 0.5, -0.5))
        axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5×", "as fast", "2×", "5×", "10×", "20×", "50×"])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.legend(loc="upper right", frameon=False, fontsize=9)
        axes.tick_params(which="both", length=0)
        axes.spines[:].set_visible(False)
    chart.savefig(file, dpi=110)
