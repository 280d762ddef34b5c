"""Small stores for the tests of pictures, and a viewer to serve them."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from msgspec import structs

import rolloutstore as rs
from rolloutstore.format import arrow
from rolloutstore.store.store import snapshot_of
from rolloutstore.view.catalog import Catalog
from rolloutstore.view.server import Viewer
from rolloutstore.view.survey import Inspection
from rolloutstore.writing.new_segment import EpisodeData, SegmentBuilder
from rolloutstore.writing.transaction import create_store, transaction

HOSTILE = '<img src=x onerror="window.hacked=1"></td><script>window.hacked=1</script>&amp; ../#?\u202e'
CAMERAS = [f"observation.images.a_camera_that_is_mounted_on_the_{side}" for side in ("left", "right", "wrist")]
# The elements that leave the window or hide a part of their text. The table scrolls, and lines may overhang a chart.
CUT_OFF = """[...document.querySelectorAll("body *")]
    .filter((node) => !node.closest("#table, .chart, option"))
    .filter((node) => node.getBoundingClientRect().right > innerWidth
        || (node.clientWidth && node.scrollWidth > node.clientWidth + 1))
    .map((node) => node.outerHTML.slice(0, 80))"""
LENGTHS = (12, 40, 5)


def driving_episode(index):
    rng, length = np.random.default_rng(index), LENGTHS[index]
    obs = rng.integers(0, 256, (length + 1, 16, 24, 3), np.uint8)
    return {
        "obs": obs,
        "recon": (obs[:length] // 2 + 100).transpose(0, 3, 1, 2).astype(np.float32) / 255,
        "terminated": np.arange(length) == length - 1,
        "priority": np.arange(length) + 0.5,
        "reward": np.arange(length) * (1.0, -1.0, 10.0)[index],
        "action": np.stack([np.arange(length), -2 * np.arange(length)], axis=1),
    }


def write_store(path, episodes, **options):
    with rs.Writer(path) as writer:
        for columns in episodes:
            writer.add(columns, **options)
    return rs.open(path)


def driving_store(path):
    with rs.Writer(path, alignment="obs_first") as writer:
        for index, task in enumerate(("reach", "pick up", "reach")):
            writer.add(driving_episode(index), meta={"task": task})
    return rs.open(path)


def hostile_store(path):
    columns = {
        "obs": np.zeros((3, 8, 8), np.uint8),
        f"frame{HOSTILE}": np.full((3, 8, 8), 200, np.uint8),
        f"plot{HOSTILE}": np.arange(3),
        f"text{HOSTILE}": [HOSTILE] * 3,
        "__proto__": np.arange(3),
    }
    return write_store(path, [columns], meta={f"value{HOSTILE}": HOSTILE}, source=HOSTILE)


def many_episodes(path, lengths, rewards):
    """One long episode, cut up afterwards: adding so many one at a time would take most of the tests' time."""
    create_store(path)
    builder = SegmentBuilder(path.with_name("staged"))
    builder.add(EpisodeData(len(rewards), {"reward": rewards}))
    staged = builder.finish()
    table = {"length": arrow.to_arrow(lengths), "source": arrow.to_arrow(np.full(len(lengths), "", object))}
    file, _ = arrow.write_table(staged.directory / "episodes.arrow", table)
    entry = structs.replace(staged.entry, episodes=len(lengths), files={**staged.entry.files, "episodes.arrow": file})
    with transaction(path) as change:
        change.append(replace(staged, entry=entry))
    return rs.open(path)


def robot_episode(index):
    """Episode 1 has a NaN and an outlier, and episode 2 a frozen camera and an idle start."""
    rng = np.random.default_rng(index)
    columns = {name: rng.integers(0, 256, (160, 12, 16, 3), np.uint8) for name in CAMERAS}
    columns |= {
        "action": rng.normal(size=(160, 24)).astype(np.float32),
        "obs": rng.normal(size=(161, 40)),
        "reward": 0.1 + np.arange(160) % 2 * 4e-16,
        "timestamp": 1.7e9 + np.arange(160) / 8,
        "task": ["reach"] * 80 + ["then lift"] * 80,
    }
    if index == 1:
        columns["action"][100:150, 20], columns["obs"][120, 30] = np.nan, 1e6
    if index == 2:
        columns[CAMERAS[1]][50:90], columns["action"][:30] = columns[CAMERAS[1]][49], 0
    return columns


def robot_store(path, count=4):
    attrs = {"fps": 80, "names": {"action": [f"joint_{letter}" for letter in "abcdefghijklmnopqrstuvwx"]}}
    with rs.Writer(path, attrs=attrs) as writer:
        for index in range(count):
            meta = {"goal": np.arange(20).reshape(4, 5) / 7}
            writer.add(robot_episode(index), history={"obs": np.full((1, 40), 0.5)}, meta=meta)
    return rs.open(path)


def surveyed(store):
    survey = Inspection(snapshot_of(store))
    survey.advance(survey.results, np.inf)
    return Catalog(snapshot_of(store), survey)


def damage(episode, column=None):
    """Cuts off the file of a column, or else the table of the episode's segment."""
    contents = snapshot_of(episode)
    entry = contents.entry(0)
    file = contents.files.root / "segments" / entry.name / (entry.columns[column].file if column else entry.table)
    file.write_bytes(file.read_bytes()[:-9])


@contextmanager
def serving(store, port=0):
    with Viewer(snapshot_of(store).files, port) as viewer:
        connections, accept = [], viewer.process_request
        viewer.process_request = lambda request, address: (connections.append(request), accept(request, address))
        thread = threading.Thread(target=viewer.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield viewer
        finally:
            viewer.shutdown()
            thread.join()
            for connection in connections:  # as the end of its process would
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
