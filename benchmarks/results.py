"""The results file, into which each row merges as it finishes."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.data import CORES
from benchmarks.suites import Figure
from benchmarks.trial import Result

PUBLISHED = Path(__file__).with_name("results.json")
_PACKAGES = "torch numpy tensorstore h5py hdf5plugin zarr pylance granular torchrl cpprb opencv-python-headless pillow"


def load(file: Path) -> Result:
    return json.loads(file.read_text()) if file.exists() else {"rows": {}, "suites": {}}


def start(file: Path, scale: str) -> Result:
    """The earlier results, unless they are of another scale or machine and so do not compare."""
    results, machine = load(file), _machine()
    earlier = results.get("machine", machine)
    if results.get("scale", scale) != scale or any(earlier[key] != machine[key] for key in ("cpu", "cores")):
        print(f"{file} is of another scale or machine, so its rows are not kept.", file=sys.stderr)
        results = {"rows": {}, "suites": {}}
    return {**results, "scale": scale, "machine": machine}


def merge(results: Result, file: Path, row: str, lines: dict[str, Result]) -> None:
    """Earlier lines of the row stay, unless they were measured on other data."""
    sizes = {line["raw_bytes"] for line in lines.values() if "raw_bytes" in line}
    earlier = results["rows"].get(row, {}).items()
    kept = {name: line for name, line in earlier if not sizes or "error" in line or line["raw_bytes"] in sizes}
    results["rows"][row] = {**kept, **lines}
    _save(results, file)


def set_suite(results: Result, file: Path, name: str, figures: list[Figure]) -> None:
    results["suites"][name] = [asdict(figure) for figure in figures]
    _save(results, file)


def _save(results: Result, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    partial.replace(file)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _machine() -> Result:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": CORES,
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "system": f"{platform.system()} {platform.release().split('-')[0]} on {platform.machine()}",
        "python": platform.python_version(),
        "kernel": subprocess.check_output([sys.executable, "-m", "rolloutstore", "--version"], text=True).strip(),
        "versions": {package: _version(package) for package in _PACKAGES.split()},
    }
