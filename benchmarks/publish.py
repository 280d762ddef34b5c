"""Rewrites the tables in docs/performance.md, and its chart, from benchmarks/results.json."""

import sys
from pathlib import Path

from benchmarks import chart, results, tables
from benchmarks.sets import FULL, ROOT
from benchmarks.trial import Result


def fill(page: str, sections: dict[str, str]) -> str:
    for name, text in sections.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        if page.count(begin) != 1 or page.count(end) != 1:
            sys.exit(f"The page must have {begin} and {end}, once each.")
        page = f"{page.partition(begin)[0]}{begin}\n{text}\n{end}{page.partition(end)[2]}"
    return page


def publish(measured: Result, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(fill(page.read_text(), tables.sections(measured)))
    chart.draw(measured, docs / "images" / "benchmark.png")


if __name__ == "__main__":
    measured = results.load(results.PUBLISHED)
    if measured.get("scale") != FULL.name:
        sys.exit(f"{results.PUBLISHED} has no full-scale results. Run `python -m benchmarks` first.")
    publish(measured, ROOT / "docs")
