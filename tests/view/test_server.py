"""What the viewer's server answers, and what it refuses."""

import http.client
import json
import signal
import subprocess
import sys
import threading
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from remote_data import Server
from view.viewer_stores import driving_store, robot_store, serving, write_store

import rolloutstore as rs
from rolloutstore.view import answers
from rolloutstore.view.server import _QUESTIONS, Viewer


def get(url, route, host=None, method="GET", token=None):
    """With the token of `url`, unless another is given."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    token = url.partition("?token=")[2] if token is None else token
    headers = ({"Authorization": f"token {token}"} if token else {}) | ({} if host is None else {"Host": host})
    try:
        connection.request(method, route, headers=headers)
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


@pytest.mark.parametrize("route", ["/", *_QUESTIONS])
def test_every_route_that_gives_data_needs_the_token(viewer, route):
    for wrong in ("", "undefined", viewer.token[:-1], viewer.token + "0", "é"):
        for status, _, body in (
            get(viewer.url, route, token=wrong),
            get(viewer.url, f"{route}?{urlencode({'token': wrong})}", token=""),
        ):
            assert (status, list(json.loads(body))) == (403, ["error"])
            assert b"?token=" in body and viewer.token.encode() not in body
    for status, headers, body in (get(viewer.url, route), get(viewer.url, f"{route}?token={viewer.token}", token="")):
        assert status in (200, 400)
        assert viewer.token not in f"{headers}{body}" and "Set-Cookie" not in headers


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
        ("steps", {"run": '{"steps": [13]}'}, "no step 13"),
        ("steps", {"run": '{"steps": []}'}, "Cannot read run"),
        ("steps", {"run": '{"steps": [0], "values": [["rewrad", 0]]}'}, "Did you mean 'reward'"),
        ("plot", {"name": "action", "elements": "[-1]"}, "Cannot read elements"),
        ("array", {"name": "goal"}, "no per-episode value 'goal'"),
        ("episodes", {"filter": "length > far"}, "'far' is not one"),
    ],
)
def test_a_bad_question_gets_a_reason(viewer, route, query, message):
    status, _, body = get(viewer.url, f"/api/{route}?{urlencode(query)}")
    assert status == 400
    assert message in json.loads(body)["error"]


def test_a_stored_next_observation_is_the_next_frame(tmp_path):
    frames = np.zeros((2, 8, 8), np.uint8)
    with Viewer(write_store(tmp_path / "s", [{"obs": frames, "next_obs": frames + 50}]).path) as viewer:
        _, following, difference = viewer.answer("/api/step", {"step": "1"})["panels"]
    assert (following["title"], difference["note"]) == ("next_obs · step 1", "mean 50.00 of 255")


def test_a_taken_port_is_a_clear_error(viewer, tmp_path):
    with pytest.raises(rs.ArgumentError, match="Choose another --port"):
        Viewer(driving_store(tmp_path / "s").path, viewer.server_address[1])


def test_the_command_serves_until_interrupted(tmp_path):
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    code = (
        "import signal as s; s.signal(s.SIGINT, s.default_int_handler); from rolloutstore.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "view", str(driving_store(tmp_path / "s").path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = process.stdout.readline().split()[-3]
            assert json.loads(get(url, "/api/store")[2])["facts"] == ["3 episodes", "57 steps", "obs_first"]
            for method in ("GET", "POST"):
                get(url, f"/nowhere?{urlsplit(url).query}", method=method)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == ""  # no log of addresses, which hold the token
    assert process.returncode == 0


def test_the_answers_of_version_0_1_keep_their_members(viewer):
    def ask(route):
        return json.loads(get(viewer.url, f"/api/{route}")[2])

    store, page, episode, step = map(ask, ("store", "episodes?sort=return", "episode?id=1", "step?id=1&step=3"))
    assert (store["name"], store["images"], store["pageRows"]) == ("s", ["obs", "recon"], 100)
    assert store["columns"][2] == {"name": "return", "sortable": True, "numeric": True}
    assert [column["name"] for column in store["columns"]] == ["id", "length", "return", "task"]
    assert (page["matches"], page["ids"], page["rows"][0]) == (3, [1, 0, 2], ["1", "40", "-780", "pick up"])
    assert (episode["length"], episode["facts"], episode["unplotted"]) == (40, [["task", "pick up"]], [])
    reward = episode["plots"][1]
    assert (reward["name"], reward["range"], reward["note"], reward["flag"]) == ("reward", ["-39", "0"], "", False)
    np.testing.assert_allclose(reward["lines"], [1 - np.array(reward["steps"]) / 39], atol=1e-4)
    assert (step["values"], step["texts"]) == ([["3", "-6"], ["-3"], ["3.5"], ["False"]], [])
    assert [panel["title"] for panel in step["panels"]] == ["obs · step 3", "obs · step 4", "difference × 3"]
    assert all(panel["image"].startswith("data:image/png;base64,") for panel in step["panels"])


def test_a_small_matrix_is_plotted_for_the_page_alone(tmp_path):
    store = write_store(tmp_path / "s", [{"chunk": np.zeros((2, 16, 14)), "x": np.arange(2)}])
    with Viewer(store.path) as viewer:
        assert [plot["name"] for plot in viewer.answer("/api/overview", {})["plots"]] == ["chunk", "x"]
        assert viewer.answer("/api/step", {})["values"] == [["0"]]


@pytest.mark.parametrize(
    ("attrs", "names"),
    [
        ({"names": {"action": {"motors": ["x", "y"]}}}, ["x", "y"]),
        ({"names": {"action": ["too few"]}}, None),
        ({"names": "none", "fps": "fast"}, None),
    ],
)
def test_elements_get_the_names_that_fit(tmp_path, attrs, names):
    with Viewer(driving_store(tmp_path / "s").set_attrs(attrs).path) as viewer:
        assert viewer.answer("/api/overview", {})["plots"][0]["names"] == names
        assert viewer.answer("/api/store", {})["fps"] is None


def test_a_question_about_an_earlier_version_is_refused(tmp_path):
    store = driving_store(tmp_path / "s")
    with serving(store) as viewer:
        route = f"/api/overview?id=0&version={viewer.answer('/api/store', {})['version']}"
        store = driving_store(tmp_path / "s").delete(1)
        viewer.answer("/api/status", {})
        assert get(viewer.url, route)[0] == 200
        store.rename_columns({"reward": "priority", "priority": "reward"})
        viewer.answer("/api/status", {})
        assert get(viewer.url, route)[0] == 409


def test_a_store_at_a_url_is_served_and_its_frames_wait_for_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "_UNASKED_REMOTE_BYTES", 1e6)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    robot_store(tmp_path / "bucket" / "s")
    with Server(tmp_path) as remote:
        threading.Thread(target=remote.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with serving(rs.open(f"{remote.url}/bucket/s", cache_dir=tmp_path / "cache")) as viewer:
                outline = viewer.answer("/api/store", {})
                while not (progress := viewer.answer("/api/survey", {}))["finished"]:
                    pass
                ids = viewer.answer("/api/episodes", {"trouble": "1", "filter": "nonfinite > 0"})["ids"]
        finally:
            remote.shutdown()
    assert (outline["name"], outline["deleteCommand"]) == ("s", "rolloutstore delete LOCAL_COPY")
    assert ([check["done"] for check in progress["checks"]], ids) == ([4, 4, 0], [1])
