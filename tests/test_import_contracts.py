"""Each import contract is broken once, in a copy, to show that it can fail."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BREAKS = {
    "Imports point one way": ("rolloutstore/format/schema.py", "rolloutstore.cli.main"),
    "No package imports in a circle": ("rolloutstore/format/schema.py", "rolloutstore.format.manifest"),
    "Code that reads imports no code that writes": ("rolloutstore/sampling/source.py", "rolloutstore.writing.staging"),
    "Only these import torch": ("rolloutstore/sampling/windows.py", "torch"),
    "Only its reader imports LeRobot": ("rolloutstore/compat/lerobot.py", "lerobot"),
    "Reading a source guesses nothing": ("converters/read/cuts.py", "converters.guess"),
}


def test_every_contract_can_fail(tmp_path):
    pytest.importorskip("importlinter")
    settings = (ROOT / "pyproject.toml").read_text()
    assert settings.count("[[tool.importlinter.contracts]]") == len(BREAKS)
    (tmp_path / "pyproject.toml").write_text(settings)
    for folder in ("rolloutstore", "converters"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for file, module in BREAKS.values():
        with (tmp_path / file).open("a") as source:
            source.write(f"import {module}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert [name for name in BREAKS if f"{name} BROKEN" not in printed] == []
