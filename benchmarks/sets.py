"""The named data sets at each scale, recorded or made on first use."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.data import Data, frame_set, step_set
from benchmarks.trial import TrialError

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache" / "benchmarks"


@dataclass(frozen=True)
class Scale:
    name: str
    frame_bytes: int
    episodes: int  # of 1,000 steps, in the sets that are said to have 2M steps
    seconds: float  # of one timing
    rounds: int


FULL = Scale("full", 600_000_000, 2000, 1.0, 3)
QUICK = Scale("quick", 20_000_000, 20, 0.05, 1)

_LATENT = {"mu": "32f2", "logvar": "32f2", "action": "3f4", "reward": "f4"}
_STATES = {"obs": "17f4", "action": "6f4", "reward": "f4", "terminated": "?"}
_NARROW = {"obs": "2f4", "action": "f4", "reward": "f4"}


class DataSets:
    def __init__(self, scale: Scale, frames: Path | None, cache: Path) -> None:
        self._scale, self._frames, self._root = scale, frames, cache / scale.name
        self._unrecordable: dict[str, str] = {}

    def get(self, name: str) -> Data:
        root, episodes, size = self._root / "data", self._scale.episodes, self._scale.frame_bytes
        match name:
            case "latent":
                return step_set(root, name, _LATENT, episodes, segments=episodes // 10)
            case "states":
                return step_set(root, name, _STATES, episodes)
            case "rewards":
                return step_set(root, name, {"reward": "f4"}, episodes)
            case "small" | "large":
                return step_set(root, name, _NARROW, episodes // 2 * (100 if name == "large" else 1))
            case "files" | "files-10":
                return frame_set(root, name, self.recorded("carracing"), size // 2, 10 if name == "files-10" else 1)
            case _:
                return frame_set(root, name, self.recorded(name), size)

    def recorded(self, name: str) -> Path:
        if self._frames and name != "photo":
            return self._frames / name
        folder = self._root / "recorded" / name
        if not folder.exists() and name not in self._unrecordable:
            print(f"  recording {name}", file=sys.stderr)
            # In a process of its own: a simulator without its system libraries may take the interpreter down.
            command = [sys.executable, "-m", "benchmarks.record", name, str(folder), self._scale.name]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            if not folder.exists():
                self._unrecordable[name] = (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]
        if name in self._unrecordable:
            raise TrialError(f"could not record {name}: {self._unrecordable[name]}")
        return folder
