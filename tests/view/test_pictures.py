"""Frames of every kind, contact sheets, GIFs and reprs."""

from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageSequence
from view.viewer_stores import HOSTILE, driving_episode, driving_store, hostile_store, write_store

from rolloutstore.cli.main import main
from rolloutstore.store.store import snapshot_of
from rolloutstore.view.frames import film_of, image_columns

RGB = np.random.default_rng(0).integers(0, 256, (10, 14, 3), np.uint8)
RGB[0, 0], RGB[0, 1] = 0, 255
GREY = RGB[..., :1].repeat(3, axis=-1)


def drawn(tmp_path, row):
    return film_of(snapshot_of(write_store(tmp_path / "s", [{"x": row[None]}])), "x").frame(0)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (RGB, RGB),
        (RGB.transpose(2, 0, 1), RGB),
        (RGB[..., 0], GREY),
        (RGB[..., :1], GREY),
        (RGB[None, ..., 0], GREY),
        ((RGB / 255).astype(np.float16), RGB),
        (RGB / 255 - 0.5, RGB),
        (RGB.transpose(2, 0, 1) / 127.5 - 1, RGB),
        (RGB.astype(np.float32), RGB),
        (RGB[..., 0].astype(np.uint16) * 100 + 7, GREY),
        (RGB[..., 0] > 99, (GREY > 99) * 255),
        (RGB[..., 0] // 64, GREY // 64 * 85),
        (np.where(RGB > 250, np.nan, RGB / 255), np.where((RGB > 250).any(-1, keepdims=True), (255, 0, 255), RGB)),
        (np.zeros((10, 14)), 0 * GREY),
    ],
)
def test_a_frame_is_drawn_as_the_picture_that_it_encodes(tmp_path, row, expected):
    np.testing.assert_array_equal(drawn(tmp_path, row), expected)


@pytest.mark.parametrize("channels_first", [False, True])
def test_many_channels_are_tiles_in_reading_order(tmp_path, channels_first):
    planes = np.stack([np.roll(RGB[..., 0], shift) for shift in range(4)])
    picture = drawn(tmp_path, planes if channels_first else planes.transpose(1, 2, 0))[..., 0]
    np.testing.assert_array_equal([picture[:10, :14], picture[:10, 15:], picture[11:, :14], picture[11:, 15:]], planes)


def test_a_stack_of_colour_frames_is_tiled(tmp_path):
    picture = drawn(tmp_path, np.stack([RGB, 255 - RGB]))
    np.testing.assert_array_equal([picture[:, :14], picture[:, 15:]], [RGB, 255 - RGB])


def test_vectors_and_small_matrices_are_no_pictures(tmp_path):
    shapes = {"state": (512,), "pose": (4, 4), "points": (100, 3), "depth": (8, 8), "obs": (7, 7, 3)}
    store = write_store(tmp_path / "s", [{name: np.zeros((1, *shape)) for name, shape in shapes.items()}])
    assert image_columns(store.schema) == ["obs", "depth"]


def render(*arguments):
    return CliRunner().invoke(main, ["render", *map(str, arguments)])


def test_a_contact_sheet_holds_the_frames_asked_for(tmp_path):
    store, obs = driving_store(tmp_path / "s"), driving_episode(1)["obs"]
    result = render(store.path, tmp_path / "a.png", "--episode", 1, "--frames", 3)
    assert "'obs' of episode 1" in result.output
    sheet = np.asarray(Image.open(tmp_path / "a.png"))
    for place, row in enumerate((0, 20, 40)):
        left = 4 + place * 124
        np.testing.assert_array_equal(sheet[20:100:5, left : left + 120 : 5], obs[row])
    assert "episodes 0, 1, 2" in render(store.path, tmp_path / "b.jpg", "--column", "obs", "--column", "recon").output
    assert Image.open(tmp_path / "b.jpg").format == "JPEG"


def test_a_gif_has_every_frame_in_order_even_equal_ones(tmp_path):
    levels = [40, 40, 40, 90, 250]
    store = write_store(tmp_path / "s", [{"obs": np.array(levels, np.uint8)[:, None, None] + np.zeros((8, 8), "u1")}])
    assert "5 frames" in render(store.path, tmp_path / "a.gif", "--fps", 10).output
    with Image.open(tmp_path / "a.gif") as gif:
        found = [(page.convert("L").getpixel((99, 99)), page.info["duration"]) for page in ImageSequence.Iterator(gif)]
    assert found == [(level, 100) for level in levels]
    render(store.path, tmp_path / "c.gif", "--fps", 30, "--frames", 3)
    with Image.open(tmp_path / "c.gif") as gif:
        assert sum(page.info["duration"] for page in ImageSequence.Iterator(gif)) == 100
    assert "2 frames evenly spaced over 5" in render(store.path, tmp_path / "b.gif", "--frames", 2).output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.txt"], "must end in .png"),
        (["a.png", "--episode", 9], "No episode here has the id 9"),
        (["a.png", "--column", "reward"], "not a picture"),
        (["a.gif", "--column", "recno"], "Did you mean 'recon'"),
        (["kept.png"], "already exists"),
    ],
)
def test_render_refuses_and_writes_nothing(tmp_path, arguments, message):
    (tmp_path / "kept.png").write_text("mine")
    result = render(driving_store(tmp_path / "s").path, tmp_path / arguments[0], *arguments[1:])
    assert result.exit_code == 1
    assert message in result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.png", "s"]
    assert (tmp_path / "kept.png").read_text() == "mine"


def test_render_without_pictures_points_to_the_viewer(tmp_path):
    store = write_store(tmp_path / "s", [{"obs": np.zeros((3, 4))}])
    assert "no column of pictures" in render(store.path, tmp_path / "a.png").output


class Parsed(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_reprs_say_what_there_is(tmp_path):
    store = driving_store(tmp_path / "s")
    assert "2 episodes, 45 steps" in repr(store[1:])
    assert "'obs': uint8[16, 24, 3] with a final row" in repr(store)
    assert repr(store[1]).startswith("<Episode 1: 40 steps; 'obs' [41, 16, 24, 3], ")
    view, episode = Parsed(store[1:]), Parsed(store[1])
    assert {"uint8[16, 24, 3] with a final row", "pick up"} <= set(view.texts)
    assert "2 episodes, 45 steps" in "".join(view.texts)
    assert (view.tags.count("img"), episode.tags.count("img"), episode.tags.count("path")) == (1, 1, 5)
    assert " -78 to 39" in episode.texts
    assert "0 episodes" in "".join(Parsed(store[:0]).texts)


def test_reprs_keep_names_as_text(tmp_path):
    store = hostile_store(tmp_path / "<script>")
    for shown in (store, store[0]):
        parsed = Parsed(shown)
        assert {f"plot{HOSTILE}", f"value{HOSTILE}", HOSTILE} <= set(parsed.texts)
        assert (parsed.tags.count("script"), parsed.tags.count("img")) == (0, 1)
        assert "\u202e" not in repr(shown)


def test_a_repr_outlives_a_damaged_file(tmp_path):
    store = driving_store(tmp_path / "s")
    next(store.path.glob("segments/*/obs.zarr/c.*")).unlink()
    assert "is damaged" in "".join(Parsed(store[0]).texts)
