"""The quick forms of the programs that use real processes."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(script, *options, folder):
    command = [sys.executable, ROOT / script, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=folder)


def test_sigkills_lose_no_acknowledged_commit(tmp_path):
    result = run("benchmarks/faults/sigkill.py", "--kills", 20, folder=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "\n0 acknowledged commits lost, 0 partial commits" in result.stdout


def test_a_short_soak_gives_right_rows(tmp_path):
    """Whether its figures are level depends on the machine, so that is left to the long form."""
    result = run("benchmarks/faults/soak.py", "--seconds", 1.5, folder=tmp_path)
    assert "no wrong row" in result.stdout, result.stderr


def test_the_live_replay_example(tmp_path):
    result = run("examples/live_replay.py", "--quick", folder=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"update +20: ", result.stdout) and "'state': float32[64]" in result.stdout
