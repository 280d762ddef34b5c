"""robomimic's HDF5: `data/demo_N` groups, and under `mask/` the names of the demos in each split."""

from typing import Any

import numpy as np

from rolloutstore.ingest.protocol import Attribute, FileFormat, SourceEpisode
from rolloutstore.ingest.recipe import Layout
from rolloutstore.ingest.rows import whole

from ..read.nesting import episodes_in
from ..read.reading import Reading

_LAYOUT = Layout(keys={"data/demo_#": "episodes"})


def recognises(content: Any) -> bool:
    if not (isinstance(content, dict) and isinstance(content.get("data"), dict)):
        return False
    return isinstance(content.get("mask"), dict) and any(key.startswith("demo_") for key in content["data"])


def episodes(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    found = episodes_in({key: child for key, child in content.items() if key != "mask"}, _LAYOUT, reading)
    for split, listed in content["mask"].items():
        if not isinstance(listed, Attribute):
            demos = {name.decode() if isinstance(name, bytes) else name for name in np.ravel(whole(listed)).tolist()}
            for episode in found:
                episode.values[f"mask/{split}"] = Attribute(np.array(episode.label.partition("/")[0] in demos))
    return found


FORMAT = FileFormat(name="robomimic", recognises=recognises, episodes=episodes)
