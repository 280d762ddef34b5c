"""The process of one suite. Its file holds the setup before, and the figures afterwards."""

import importlib
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    suite, file = importlib.import_module(f"benchmarks.suites.{sys.argv[1]}"), Path(sys.argv[2])
    file.write_bytes(pickle.dumps(list(suite.measure(pickle.loads(file.read_bytes())))))
