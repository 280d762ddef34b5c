"""Contact sheets and GIFs. Each `Snapshot` here holds one episode."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from rolloutstore.errors import ArgumentError
from rolloutstore.messages import counted
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.frames import Film, film_of, spaced

_PAPER, _INK, _FAINT = (20, 23, 28), (226, 230, 236), (146, 155, 168)
_GAP, _LINE = 4, 16
_MAX_PIXELS = 1 << 30  # Pillow holds a whole picture, or all frames of a GIF, in memory


def contact_sheet(episodes: Sequence[Snapshot], names: Sequence[str], frames: int, side: int = 128) -> Image.Image:
    """A strip of evenly spaced frames for each episode and column."""
    strips = [(episode, name, film_of(episode, name)) for episode in episodes for name in names]
    sizes = [_cell_size(film, side) for _, _, film in strips]
    across = min(frames, max(len(film) for _, _, film in strips))
    width = max(across * (max(size[0] for size in sizes) + _GAP) + _GAP, 2 * side)
    height = sum(size[1] + 2 * _LINE + _GAP for size in sizes) + _GAP
    _check_size(width * height)
    sheet, top = Image.new("RGB", (width, height), _PAPER), _GAP
    for (episode, name, film), size in zip(strips, sizes, strict=True):
        title = [f"episode {episode.ids[0]}", name, counted(int(episode.lengths[0]), "step"), film.legend()]
        _write(sheet, (_GAP, top), "   ".join(title), _INK)
        # Spaced alike in every strip of an episode, so that a frame stands above its reconstruction.
        for place, row in enumerate(spaced(min(len(other) for owner, _, other in strips if owner is episode), frames)):
            left = _GAP + place * (size[0] + _GAP)
            sheet.paste(_picture(film, row, size), (left, top + _LINE))
            _write(sheet, (left, top + _LINE + size[1]), _row_label(episode, row), _FAINT)
        top += size[1] + 2 * _LINE + _GAP
    return sheet


def write_gif(path: Path, episodes: Sequence[Snapshot], names: Sequence[str], most: int, fps: float) -> tuple[int, int]:
    films = [(episode, name, film_of(episode, name)) for episode in episodes for name in names]
    sizes = [_cell_size(film, 256 if len(films) <= 4 else 128) for _, _, film in films]
    cell = max(size[0] for size in sizes) + _GAP, max(size[1] for size in sizes) + 2 * _LINE
    across = len(names) * math.ceil(math.sqrt(len(episodes) / len(names)))
    size = across * cell[0] + _GAP, math.ceil(len(films) / across) * cell[1] + _GAP
    count = max(len(film) for _, _, film in films)
    rows = spaced(count, most)
    _check_size(len(rows) * size[0] * size[1])

    def page(row: int) -> Image.Image:
        image = Image.new("RGB", size, _PAPER)
        for place, (episode, name, film) in enumerate(films):
            left, top = _GAP + place % across * cell[0], _GAP + place // across * cell[1]
            held = min(row, len(film) - 1)  # a shorter episode rests on its last frame
            panel = Image.new("RGB", (cell[0] - _GAP, cell[1]), _PAPER)
            panel.paste(_picture(film, held, sizes[place]), (0, _LINE))
            _write(panel, (0, 0), f"episode {episode.ids[0]}   {name}", _INK)
            _write(panel, (0, _LINE + sizes[place][1]), _row_label(episode, held), _FAINT)
            image.paste(panel, (left, top))
        return image

    pages = map(page, rows)
    # A GIF counts in hundredths of a second, and browsers slow anything under two of them down.
    # So 30 a second take 3, 4 and 3 of them in turn.
    ends = [round(100 * page / min(fps, 50)) for page in range(len(rows) + 1)]
    durations = [10 * (end - start) for start, end in pairwise(ends)]
    next(pages).save(path, save_all=True, append_images=pages, duration=durations, loop=0)
    return len(rows), count


def _check_size(pixels: int) -> None:
    if pixels > _MAX_PIXELS:
        raise ArgumentError(f"That is {pixels:,} pixels, over {_MAX_PIXELS:,}. Ask for fewer --frames or episodes.")


def _cell_size(film: Film, side: int) -> tuple[int, int]:
    """Small frames grow by a whole factor, which keeps their pixels square. Large ones shrink."""
    height, width, _ = film.frame(0).shape
    longest = max(height, width)
    scale = max(1, round(side / longest)) if longest <= 3 * side else 3 * side / longest
    return max(1, round(width * scale)), max(1, round(height * scale))


def _picture(film: Film, row: int, size: tuple[int, int]) -> Image.Image:
    image = Image.fromarray(film.frame(row))
    return image.resize(size, Image.Resampling.NEAREST if size[0] >= image.width else Image.Resampling.BOX)


def _row_label(episode: Snapshot, row: int) -> str:
    return "final" if row == episode.lengths[0] else f"step {row}"


def _write(image: Image.Image, corner: tuple[int, int], text: str, colour: tuple[int, int, int]) -> None:
    line = "".join(filter(str.isprintable, text[:200]))
    ImageDraw.Draw(image).text(corner, line, colour, _font())


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)
