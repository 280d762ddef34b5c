"""Converts and reads with an installed rolloutstore. usage: use_install.py KERNEL WARNINGS"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np

import rolloutstore as rs

kernel, warnings = sys.argv[1], int(sys.argv[2])
package, command = Path(rs.__file__).parent, Path(sys.executable).with_name("rolloutstore")
assert package.is_relative_to(Path(sys.prefix)), f"{package} is not the installed package"
assert (package / "py.typed").is_file() and any((package / "view/static").iterdir())
assert kernel in subprocess.run([command, "--version"], capture_output=True, text=True, check=True).stdout

episodes = np.random.default_rng(0).integers(0, 2, (3, 20, 32, 1, 3), np.uint8).repeat(32, axis=3)
Path("source").mkdir()
for number, frames in enumerate(episodes):
    np.savez(f"source/{number}.npz", observations=frames, actions=np.arange(20))
conversion = subprocess.run([command, "convert", "source", "store"], capture_output=True, text=True)
assert conversion.returncode == 0 and conversion.stderr.count("C kernel is missing") == warnings, conversion.stderr

windows = rs.Windows(rs.open("store"), 20)
assert np.array_equal(windows[:]["obs"], episodes)
references = sys.getrefcount(None)
for _ in range(2000):
    windows[0]
assert sys.getrefcount(None) > references - 1000, "the kernel returns None without a reference"
if importlib.util.find_spec("torch"):
    batch = next(iter(rs.Loader(windows, 3)))
    assert np.array_equal(batch["obs"].numpy(), episodes[batch["_episode"].numpy()])
