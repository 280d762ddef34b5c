"""Small stores for the tests of pictures, and a viewer to serve them."""

import threading
from contextlib import contextmanager

import numpy as np

import rolloutstore as rs
from rolloutstore.view.server import Viewer

HOSTILE = '<img src=x onerror="window.hacked=1"></td><script>window.hacked=1</script>&amp; ../#?\u202e'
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


@contextmanager
def serving(store):
    with Viewer(store) as viewer:
        thread = threading.Thread(target=viewer.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield viewer
        finally:
            viewer.shutdown()
            thread.join()
