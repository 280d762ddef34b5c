"""Writes begun_by_version_2.zip, with a release whose recipes have version 1: python write_with_release.py

For each source in SOURCES, the archive has its files, the recipe that the release saved, and a store whose conversion
broke off after its first segment.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

LENGTHS = (9, 14, 11, 10)
STEPS = np.arange(sum(LENGTHS))
EPISODE = np.repeat(np.arange(len(LENGTHS)), LENGTHS)


def actions(episode):
    return STEPS[episode == EPISODE] / 2


def flat_files(folder):
    done = np.append(np.diff(EPISODE) > 0, True)
    for number in (0, 1):
        rows = number == EPISODE // 2
        np.savez(folder / f"{number}.npz", states=np.stack([STEPS, -STEPS], 1)[rows], u=STEPS[rows] / 2, fin=done[rows])
    return {"rename": {"u": "action", "fin": "done"}}


def logs_beside_frames(folder):
    for episode in range(len(LENGTHS)):
        (own := folder / f"run_{episode}/rgb").mkdir(parents=True)
        lines = [f"{action};a".replace(".", ",") for action in actions(episode)]
        own.with_name("log.csv").write_text("\n".join(["action;room", *lines]))
        for step in range(LENGTHS[episode]):
            Image.new("RGB", (8, 8), (step, episode, 0)).save(own / f"{step}.png")
    return {}


def files_of_columns(folder):
    for episode in range(len(LENGTHS)):
        np.save(folder / f"action_{episode}.npy", actions(episode))
        np.save(folder / f"obs_{episode}.npy", np.ones((LENGTHS[episode] + 1, 3)))
    return {}


SOURCES = (flat_files, logs_beside_frames, files_of_columns)


def main():
    import rolloutstore as rs
    from rolloutstore.ingest import plan
    from rolloutstore.writing.new_segment import SegmentBuilder

    plan.SEGMENT_BYTES, finish = 1, SegmentBuilder.finish

    def finish_once(builder):
        SegmentBuilder.finish = None
        return finish(builder)

    with tempfile.TemporaryDirectory() as top:
        for write in SOURCES:
            (source := Path(top, write.__name__, "source")).mkdir(parents=True)
            options = write(source) | {"workers": 1, "save_recipe": source.with_name("recipe.toml")}
            SegmentBuilder.finish = finish_once
            with suppress(TypeError):
                rs.convert(source, source.with_name("store"), **options)
        shutil.make_archive(str(Path(__file__).with_name("begun_by_version_2")), "zip", top)


if __name__ == "__main__":
    main()
