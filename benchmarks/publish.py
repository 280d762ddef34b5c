"""Rewrites the tables and charts of docs/performance.md and the README, from benchmarks/results.json."""

import sys

from benchmarks import chart, headline, results, tables
from benchmarks.sets import FULL, ROOT
from benchmarks.trial import Result


def fill(page: str, sections: dict[str, str]) -> str:
    for name, text in sections.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        if page.count(begin) != 1 or page.count(end) != 1:
            sys.exit(f"The page must have {begin} and {end}, once each.")
        page = f"{page.partition(begin)[0]}{begin}\n{text}\n{end}{page.partition(end)[2]}"
    return page


def publish(measured: Result) -> None:
    pages = {"docs/performance.md": tables.sections(measured), "README.md": {"headline": headline.tables(measured)}}
    for name, sections in pages.items():
        (ROOT / name).write_text(fill((ROOT / name).read_text(), sections))
    chart.draw(measured, ROOT / "docs/images/benchmark.png")
    headline.draw(measured, ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    measured = results.load(results.PUBLISHED)
    if measured.get("scale") != FULL.name:
        sys.exit(f"{results.PUBLISHED} has no full-scale results. Run `python -m benchmarks` first.")
    publish(measured)
