"""Every public name has a docstring with an example, and the examples give what they show."""

import doctest
import inspect
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from make_reference import PAGE, public_members, public_names, reference

import rolloutstore as rs

DOCSTRINGS = {
    inspect.getdoc(value): label
    for name, kind in public_names().items()
    for label, value in [(name, kind), *((f"{name}.{key}", value) for key, value in public_members(kind).items())]
}


def examples(value):
    return "".join(example.source for example in doctest.DocTestParser().get_examples(inspect.getdoc(value) or ""))


@pytest.mark.parametrize("name", public_names())
def test_a_name_and_its_members_are_explained_and_shown(name):
    kind = public_names()[name]
    members = public_members(kind)
    assert examples(kind)
    assert [key for key, value in members.items() if not inspect.getdoc(value)] == []
    shown = "".join(map(examples, [kind, *members.values()]))
    assert [key for key in members if f".{key}" not in shown] == []


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the reference says that its examples begin with."""
    folder, random = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    (folder / "datasets/carracing").mkdir(parents=True)
    with rs.Writer(folder / "car.rollouts", alignment="obs_first", attrs={"fps": 10}) as writer:
        for number in range(12):
            steps = {
                "obs": random.integers(0, 256, (21, 16, 16, 3), np.uint8),
                "state": random.random((21, 3), np.float32),
                "action": random.random((20, 3), np.float32),
                "reward": np.arange(20.0),
                "terminated": np.arange(20) == 19,
            }
            writer.add(steps, meta={"task": f"track {number % 4}"}, source=f"run {number}")
            np.savez(folder / f"datasets/carracing/rollout_{number}", **steps)
    return folder


@pytest.mark.parametrize("text", [text for text in DOCSTRINGS if ">>> " in (text or "")], ids=DOCSTRINGS.get)
def test_an_example_gives_what_it_shows(text, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    store = rs.open("car.rollouts")
    windows = rs.Windows(store, length=8)
    given = {"rs": rs, "np": np, "pc": pc, "torch": torch, "store": store, "windows": windows}
    given |= {"loader": rs.Loader(windows, batch_size=16), "mix": rs.Mix({"a": windows, "b": windows})}
    given["pool"] = rs.Pool(100, lambda n: {"state": np.zeros((n, 3))}, initial={"age": 0})
    with rs.Writer("empty.rollouts") as given["writer"]:
        test = doctest.DocTestParser().get_doctest(text, given, DOCSTRINGS[text], None, None)
        assert doctest.DocTestRunner(optionflags=doctest.IGNORE_EXCEPTION_DETAIL).run(test).failed == 0


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "Run `make reference`."
