"""Point clouds and the ages of streams, in the viewer and the commands that describe a store."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from view.test_server import get
from view.viewer_stores import serving, surveyed, write_store

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.store.store import snapshot_of
from rolloutstore.view.frames import film_of

CORNERS = np.array([[0, 0, 0], [1, 1, 1], [1, 0, 0]], np.float32)
COUNTS = [300, 0, 600, 900] * 10


def recording(number):
    ages = np.arange(40) % 4 * 0.01
    clouds = [np.tile(CORNERS, (count // 3, 1)) for count in COUNTS]
    if number == 2:
        ages[20:23], clouds[3][7, 1] = (0.2, 0.3, 0.4), np.nan
    events = np.arange(40) * 0.1
    return {"points": clouds, "all/joints": [np.ones((2, 6))] * 40, "age/joints": ages, "age/button": events}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("recordings") / "s", map(recording, range(5)))


def test_a_late_stream_and_a_bad_point_are_found(store):
    table = surveyed(store).table
    assert (table["late"].to_pylist(), table["nonfinite"].to_pylist()) == ([0, 0, 3, 0, 0], [0, 0, 1, 0, 0])
    with serving(store) as viewer:
        findings = json.loads(get(viewer.url, "/api/findings?id=2")[2])["findings"]
    assert [(f["measure"], f["column"], f["step"], f["largest"]) for f in findings] == [
        ("nonfinite", "points", 3, ""),
        ("late", "age/joints", 22, "0.4"),
    ]


def test_a_cloud_is_drawn_from_above_with_its_heights(store):
    film = film_of(snapshot_of(store[:1]), "points")
    picture = film.frame(0)
    (top, right), (bottom, left), corner = np.argwhere(picture.any(axis=2)).tolist()
    assert corner == [bottom, right] and top < 20 and left < 20 and bottom > 235 and right > 235
    assert picture[top, right, 0] > picture[top, right, 2] and picture[bottom, left, 0] < picture[bottom, left, 2]
    assert not film.frame(1).any()


def test_the_routes_give_clouds_as_pictures_and_their_counts_as_plots(store):
    with serving(store) as viewer:
        about, episode, step = (
            json.loads(get(viewer.url, f"/api/{r}?id=0&step=2")[2]) for r in ("store", "episode", "step")
        )
    assert about["cameras"] == ["points"] and "from above" in step["panels"][0]["note"]
    plots = {plot["name"]: plot for plot in episode["plots"]}
    assert list(plots) == ["age/joints", "age/button", "points", "all/joints"] and step["values"][2] == ["600"]
    np.testing.assert_allclose(plots["points"]["lines"][0], np.array(COUNTS) / 900, atol=1e-3)


def test_the_commands_and_notebooks_take_clouds(store, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, [arguments[0], str(store.path), *map(str, arguments[1:])])
        assert result.exit_code == 0, result.output
        return result.output

    points = json.loads(run("info", "--stats", "--json"))["columns"]["points"]
    assert (points["shape"], points["stats"]["rows"], points["stats"]["nans"]) == ([None, 3], 5 * sum(COUNTS), 1)
    assert "[None, 3]" in run("info", "--stats")
    run("render", tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").width > 1000
    assert "<img" in store._repr_html_() and "<svg" in store[0]._repr_html_()
    with pytest.raises(rs.SchemaError, match="items="):
        rs.Pool(4, store)
