"""Runs the Python in the README and docs/, and follows their links."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import rolloutstore as rs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n+)?```python\n(.*?)```", re.DOTALL)


def runnable(page):
    return [code for skipped, code in BLOCK.findall(page.read_text()) if not skipped]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def make_what_the_pages_assume():
    rng, folder = np.random.default_rng(0), Path("datasets/carracing/thread_0")
    folder.mkdir(parents=True)
    with rs.Writer("car.rollouts", alignment="obs_first") as writer:
        for number in range(12):
            steps = 130 + number
            obs = rng.integers(0, 256, (steps + 1, 4, 1, 3), np.uint8).repeat(16, axis=1).repeat(64, axis=2)
            action, reward = rng.random((steps, 3), np.float32), rng.normal(size=steps)
            last = np.arange(steps) == steps - 1
            flags = {"terminated": last & (number % 2 == 0), "truncated": last & (number % 2 == 1)}
            writer.add({"obs": obs, "action": action, "reward": reward, **flags}, meta={"task": f"track {number % 4}"})
            np.savez(folder / f"rollout_{number}", observations=obs[1:], actions=action, rewards=reward, terminals=last)


def make_a_lerobot_folder():
    with rs.Writer("recorded.rollouts", codec="video", alignment="obs_first", attrs={"fps": 10}) as writer:
        frames = np.arange(40, dtype=np.uint8)[:, None, None, None] + np.zeros((128, 128, 3), np.uint8)
        writer.add(
            {"observation.image": frames, "action": np.arange(80, dtype="f4").reshape(40, 2)}, meta={"task": "a"}
        )
    rs.export("recorded.rollouts", "datasets/pusht", format="lerobot")


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_what_the_pages_assume()
    if "datasets/pusht" in page.read_text():
        make_a_lerobot_folder()
    if "datasets/bags" in page.read_text():
        monkeypatch.syspath_prepend(ROOT / "examples")
        import_module("ros_bag").record(Path("datasets/bags/demo"), 1_790_000_000, np.random.default_rng(0))
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(runnable(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
    rs.open("car.rollouts").verify()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings], target


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_tour_names_files_that_exist():
    tour = prose(ROOT / "docs/code-map.md")
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.h))`", tour)
    assert len(paths) > 40
    assert [path for path in paths if not any((home / path).exists() for home in (ROOT, ROOT / "rolloutstore"))] == []
