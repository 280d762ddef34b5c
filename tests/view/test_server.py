"""What the viewer's server answers, and what it refuses."""

import http.client
import json
import signal
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from view.viewer_stores import driving_store, serving, write_store

import rolloutstore as rs
from rolloutstore.view.catalog import Catalog, histogram
from rolloutstore.view.server import Viewer


def get(url, route, host=None, method="GET"):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    try:
        connection.request(method, route, headers={} if host is None else {"Host": host})
        response = connection.getresponse()
        return response.status, response.headers, response.read()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    with serving(driving_store(tmp_path_factory.mktemp("viewer") / "s")) as served:
        yield served


def test_it_listens_on_loopback_with_a_strict_policy(viewer):
    status, headers, _ = get(viewer.url, "/")
    assert (status, viewer.socket.getsockname()[0]) == (200, "127.0.0.1")
    assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in headers


@pytest.mark.parametrize("route", ["/", "/api/store"])
def test_only_loopback_names_are_answered(viewer, route):
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80", "other.test#localhost", ""):
        assert get(viewer.url, route, host)[0] == 403
    assert get(viewer.url, route, "localhost:9000")[0] == 200


def test_no_route_names_a_file(viewer):
    for route in ("/manifest.json", "/../server.py", "/%2e%2e/server.py", "/static/viewer.js", "/segments/"):
        assert get(viewer.url, route)[0] == 404
    assert get(viewer.url, "/api/store", method="POST")[0] == 501


@pytest.mark.parametrize(
    ("route", "query", "message"),
    [
        ("step", {"id": 99}, "No episode here has the id 99"),
        ("step", {"id": 10**30}, "No episode here"),
        ("step", {"step": -1}, "no step -1"),
        ("step", {"step": "x"}, "must be an integer"),
        ("step", {"left": "reward"}, "no image column 'reward'"),
        ("episodes", {"sort": "tsak"}, "Did you mean 'task'"),
        ("episodes", {"filter": "length >"}, "Cannot read '>'"),
        ("episodes", {"filter": "length > far"}, "'far' is not one"),
    ],
)
def test_a_bad_question_gets_a_reason(viewer, route, query, message):
    status, _, body = get(viewer.url, f"/api/{route}?{urlencode(query)}")
    assert status == 400
    assert message in json.loads(body)["error"]


def test_a_stored_next_observation_is_the_next_frame(tmp_path):
    frames = np.zeros((2, 8, 8), np.uint8)
    with Viewer(write_store(tmp_path / "s", [{"obs": frames, "next_obs": frames + 50}])) as viewer:
        _, following, difference = viewer.answer("/api/step", {"step": "1"})["panels"]
    assert (following["title"], difference["note"]) == ("next_obs · step 1", "mean 50.00 of 255")


def test_a_taken_port_is_a_clear_error(viewer, tmp_path):
    with pytest.raises(rs.ArgumentError, match="Choose another --port"):
        Viewer(driving_store(tmp_path / "s"), viewer.server_address[1])


def test_the_command_serves_until_interrupted(tmp_path):
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    code = (
        "import signal as s; s.signal(s.SIGINT, s.default_int_handler); from rolloutstore.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "view", str(driving_store(tmp_path / "s").path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-3]
            assert json.loads(get(url, "/api/store")[2])["facts"] == ["3 episodes", "57 steps", "obs_first"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalog") / "s"
    values = [
        {"task": "Pick up", "won": True, "seed": np.uint64(2**63 + 1), "gain": np.float16(0.1), "return": 7},
        {"task": "reach", "won": False, "seed": np.uint64(2**63), "gain": np.float16(2), "goal": [1.0, 2.0]},
        {},
    ]
    with rs.Writer(path) as writer:
        for meta, reward in zip(values, (1, np.nan, 3), strict=True):
            writer.add({"reward": np.full((2, 2), reward, np.float16)}, meta=meta)
    return Catalog(rs.open(path))


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("pick", [0]),
        ('task="Pick up"', [0]),
        ("task != reach", [0]),
        ("won = false", [1]),
        (f"seed > {2**63}", [0]),
        ("seed > -1 and gain >= 2", [1]),
        ("return = 7", [0]),
        ("return* = 12", [2]),
        ("", [0, 1, 2]),
    ],
)
def test_filters(catalog, query, ids):
    assert catalog.page(query, "id", False, 0)["ids"] == ids


def test_missing_values_sort_last(catalog):
    for name, ids in {"gain": [1, 0, 2], "won": [0, 1, 2], "task": [1, 0, 2], "return*": [2, 0, 1]}.items():
        assert catalog.page("", name, True, 0)["ids"] == ids


@pytest.mark.parametrize("values", [[1.0, 1.0], [-1.7e308, 1.7e308], [1.0, 1.0 + 2e-16], [0.0, np.inf, np.nan, 2.0]])
def test_a_histogram_counts_every_finite_value(values):
    assert sum(histogram(np.array(values))["counts"]) == 2
