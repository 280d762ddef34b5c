"""Importing this registers a reader of stores with LeRobot. `lerobot-train` imports it when given

--dataset.discover_packages_path=rolloutstore.lerobot --dataset.root=file:///data/pusht.rollouts
"""

import sys

from rolloutstore.errors import ArgumentError, MissingExtraError

STORAGE_FORMAT = "rolloutstore"

try:
    from lerobot.configs.parser import parse_arg
    from lerobot.datasets import storage
    from lerobot.datasets.storage import register_dataset_reader
except ImportError as error:
    raise MissingExtraError(
        f"rolloutstore.lerobot needs LeRobot 0.7.1 or later ({error}). With Python 3.12 or later, run: "
        "pip install 'lerobot[training]>=0.7.1'. rolloutstore.compat.LeRobotDataset works without it."
    ) from error

register_dataset_reader(STORAGE_FORMAT, f"{__name__}.reader")
# LeRobot asks its readers about a root in this order. That of Lance would make a folder of a mistyped path, and
# fails on a root that is a file or a web address.
_readers = storage._DATASET_READER_MODULES  # noqa: SLF001
_readers.update({name: _readers.pop(name) for name in list(_readers) if name != STORAGE_FORMAT})

# With a plain path LeRobot asks no reader, and would try to download its repo_id into the store.
_root = parse_arg("dataset.root", sys.argv[1:])
if _root and "://" not in _root and parse_arg("dataset.discover_packages_path", sys.argv[1:]) == __name__:
    raise ArgumentError(f"LeRobot hands only a URL to {__name__}. Write --dataset.root=file://{_root}")
