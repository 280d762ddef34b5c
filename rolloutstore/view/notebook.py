"""HTML for stores and episodes in a notebook: no scripts, and a bounded number of rows read."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape

import numpy as np

from rolloutstore.errors import RolloutStoreError
from rolloutstore.messages import brief, counted
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.frames import columns_of, data_url, image_columns
from rolloutstore.view.sheets import contact_sheet
from rolloutstore.view.traces import plotted_columns, trace

_EPISODES, _FRAMES, _MAX_ROWS, _MAX_PLOTS = 5, 8, 40, 6
_CELL = 'style="text-align:left;padding:2px 8px"'
_WIDTH, _HEIGHT = 320, 36
_COLOURS = ("#3b82f6", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#ef4444", "#84cc16")


def store_html(store: Snapshot) -> str:
    visible, alignment = store.schema.visible, store.manifest.alignment
    title = f"<b>Store</b> {escape(store.files.describe())}: {counted(len(store), 'episode')}, "
    title += counted(int(store.lengths.sum()), "step") + (f", {alignment}" if alignment else "")
    columns = _table(["column", "row"], [[escape(name), str(column)] for name, column in visible.items()])
    head = store.table().slice(0, _EPISODES)
    rows = [[escape(brief(value)) for value in row.values()] for row in head.to_pylist()]
    episodes = _table(head.schema.names, rows, len(store))
    first = [store.take(np.array([position])) for position in range(min(2, len(store)))]
    pictures = _or_error(lambda: _strips(first, image_columns(visible)[:1]))
    return f"<div><p>{title}</p>{columns}{episodes}{pictures}</div>"


def episode_html(episode: Snapshot) -> str:
    columns = columns_of(episode)
    plotted, source = plotted_columns(columns)[:_MAX_PLOTS], episode.table()["source"][0].as_py()
    title = f"<b>Episode {episode.ids[0]}</b>: {counted(int(episode.lengths[0]), 'step')}"
    title += f", from {escape(source)}" if source else ""
    rows = [
        [escape(name), str(column), _or_error(partial(_sparkline, episode, name)) if name in plotted else ""]
        for name, column in columns.items()
    ]
    values = _table(["per episode", "value"], [[escape(k), escape(brief(v))] for k, v in episode.values(0).items()])
    pictures = _or_error(lambda: _strips([episode], image_columns(columns)[:3]))
    return f"<div><p>{title}</p>{pictures}{_table(['column', 'row', ''], rows)}{values}</div>"


def _or_error(draw: Callable[[], str]) -> str:
    """A damaged or evicted file should not hide what else there is to see."""
    try:
        return draw()
    except RolloutStoreError as error:
        return f"<p>{escape(str(error))}</p>"


def _strips(episodes: Sequence[Snapshot], names: Sequence[str]) -> str:
    if not episodes or not names:
        return ""
    return f'<img alt="frames" style="max-width:100%" src="{data_url(contact_sheet(episodes, names, _FRAMES, 80))}">'


def _sparkline(episode: Snapshot, name: str) -> str:
    view, length = episode.column(name), int(episode.lengths[0])
    steps, heights, extent, marks, _ = trace(view, range(length), _WIDTH)
    if extent is None:
        return "no finite values"
    across = steps * _WIDTH / max(1, length - 1)
    paths = ""
    for line, colour in zip(heights, _COLOURS, strict=False):
        points = zip(across, (1 - line) * (_HEIGHT - 2) + 1, np.isnan(np.r_[np.nan, line]), strict=False)
        path = "".join(f"{'M' if gap else 'L'}{x:.1f} {y:.1f}" for x, y, gap in points if not np.isnan(y))
        paths += f'<path d="{path}" fill="none" stroke="{colour}"/>'
    picture = f'<svg width="{_WIDTH}" height="{_HEIGHT}" style="vertical-align:middle">{paths}</svg>'
    notes = [" to ".join(extent), *dict.fromkeys(f"has {kind}" for kind, _, _ in marks)]
    return picture if view.column.dtype == bool else f"{picture} {', '.join(notes)}"


def _table(heads: Iterable[str], rows: Sequence[Sequence[str]], total: int = 0) -> str:
    """`rows` are HTML already."""
    if not rows:
        return ""
    lines = ["".join(f"<th {_CELL}>{escape(head)}</th>" for head in heads)]
    lines += ["".join(f"<td {_CELL}>{cell}</td>" for cell in row) for row in rows[:_MAX_ROWS]]
    if more := max(total, len(rows)) - len(rows[:_MAX_ROWS]):
        lines.append(f'<td colspan="{len(rows[0])}" {_CELL}>and {more:,} more</td>')
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
