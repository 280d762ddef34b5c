"""One tour of the viewer in a stock Firefox, which Playwright cannot drive, over WebDriver BiDi."""

import json
import shlex
import shutil
import subprocess
import threading
import time

import pytest
from view.viewer_stores import CAMERAS, CUT_OFF, robot_store, serving
from websockets.sync.client import connect

PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
}
DOWN, RIGHT = "\ue015", "\ue014"


class Tab:
    def __init__(self, socket):
        self._socket, self.faults = socket, []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.context = self.send("browsingContext.create", type="tab")["context"]  # the first one has no focus

    def send(self, method, **parameters):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        while (reply := json.loads(self._socket.recv(60)))["type"] == "event":
            self.faults.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def do(self, command, **parameters):
        return self.send(f"browsingContext.{command}", context=self.context, **parameters)

    def value(self, expression):
        target, script = {"context": self.context}, f"JSON.stringify({expression})"
        return json.loads(
            self.send("script.evaluate", expression=script, target=target, awaitPromise=False)["result"]["value"]
        )

    def shows(self, selector, *texts):
        deadline = time.monotonic() + 30
        script = f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)"
        while (found := self.value(script)) != list(texts) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert found == list(texts)

    def press(self, *keys):
        self._act("key", [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")])

    def click(self, selector):
        box = self.value(f"document.querySelector({selector!r}).getBoundingClientRect()")
        move = {"type": "pointerMove", "x": int(box["x"] + 8), "y": int(box["y"] + 8)}
        self._act("pointer", [move, *({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))])

    def _act(self, device, actions):
        self.send(
            "input.performActions", context=self.context, actions=[{"type": device, "id": device, "actions": actions}]
        )


@pytest.fixture
def tab(tmp_path):
    if not (firefox := shutil.which("firefox-esr")):
        pytest.skip("No firefox-esr is on PATH. On Debian: apt-get install firefox-esr")
    (profile := tmp_path / "profile").mkdir()
    (profile / "user.js").write_text("".join(f"user_pref({json.dumps(pair)[1:-1]});\n" for pair in PREFERENCES.items()))
    command = [firefox, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0", "about:blank"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "BiDi listening" in line)
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:
                yield Tab(socket)
        finally:
            process.terminate()


def test_a_tour(tab, tmp_path):
    store = robot_store(tmp_path / "my store")
    with serving(store) as viewer:
        tab.do("setViewport", viewport={"width": 1280, "height": 800})
        tab.do("navigate", url=viewer.url + "#1/120", wait="complete")
        tab.shows("#panels figcaption", *(f"{name} · step 120" for name in CAMERAS))
        tab.shows("#trouble button", "nonfinite in 1", "outliers in 1", "frozen in 1", "idle in 1")
        tab.shows(".values .bad", "[20] joint_unan")
        tab.press("m", DOWN)
        tab.shows("#episode", "Episode 2")
        assert shlex.split(tab.value("command.textContent"))[2:] == [str(store.path), "1"]
        tab.do("traverseHistory", delta=-1)
        tab.shows("#position", "step 120 / 159")
        tab.press(" ")
        tab.shows("#position", "step 159 / 159")

        tab.click("#mark")
        tab.shows("#mark", "Mark")
        tab.press(" ")
        tab.shows("#play, #mark", "Pause", "Mark")
        tab.shows("#play, #position, #mark", "Play", "step 159 / 159", "Mark")
        tab.click("#rows input")
        tab.press(" ")
        tab.shows("#play", "Pause")
        tab.shows("#play, #position", "Play", "step 159 / 159")
        assert shlex.split(tab.value("command.textContent"))[3:] == ["0"]
        tab.value("speed.focus() ?? null")
        tab.press(DOWN, DOWN)
        tab.shows("#episode, #speed :checked", "4× · 320 /s", "Episode 1")
        tab.click("#episode")
        for width in (900, 390):
            tab.do("setViewport", viewport={"width": width, "height": 800})
            assert tab.value(CUT_OFF) == []

        answer, over = viewer.answer, threading.Event()
        viewer.answer = lambda route, query: over.wait() and answer(route, query)
        try:
            tab.press(RIGHT)
            tab.shows("#connection", "Waiting for the viewer. It is busy, or the connection has stalled.")
        finally:
            over.set()
        tab.shows("#connection, #position", "", "final row")
    assert not tab.faults
