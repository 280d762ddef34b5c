"""RLlib's JSON and Parquet output. A line is a batch, which need not begin or end with an episode."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from rolloutstore.errors import SourceError
from rolloutstore.ingest.protocol import FileFormat, SourceEpisode
from rolloutstore.ingest.recipe import Mark
from rolloutstore.ingest.rows import BLOCK_BYTES, whole

from ..containers.pickles import load_pickle
from ..read.reading import Reading
from ..read.stated import episodes_by_marks, whole_episode
from ..read.values import flatten, plain


def recognises(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    kind = first.get("type") if isinstance(first, dict) else None
    if isinstance(kind, str):
        return kind in ("SampleBatch", "MultiAgentBatch")
    # Its Parquet files have a row for each step, and no type.
    is_table = isinstance(content, dict) and {"eps_id", "obs", "rewards"} <= content.keys()
    return is_table and isinstance(content["obs"], list) and any(map(_is_packed, content["obs"][:1]))


def _is_packed(value: Any) -> bool:
    """A compressed array is a pickle, in an LZ4 frame, in base64."""
    return isinstance(value, str) and value.startswith("BCJNG")


def episodes(content: Any, reading: Reading) -> Iterator[SourceEpisode]:
    found: dict[Any, dict[str, Any]] = {}
    for line in content if isinstance(content, list) else [content]:
        for policy, batch in line.get("policy_batches", {None: line}).items():
            columns = {key: _unpacked(whole(value), reading) for key, value in batch.items()}
            values = {key: value for key, value in columns.items() if isinstance(value, str | int | float)}
            values |= {} if policy is None else {"policy": policy}
            steps = len(columns["rewards"])
            # Recurrent states and the like have a row for each sequence.
            timed = {k: v for k, v in columns.items() if hasattr(v, "__len__") and k not in values and len(v) == steps}
            for key in columns.keys() - timed.keys() - values.keys():
                reading.notes.leave_out(repr(key), "it has no row for each step")
            ids, agents = (timed.get(key, [None] * steps) for key in ("eps_id", "agent_index"))
            for row in range(steps):
                rows = found.setdefault((policy, ids[row], agents[row]), defaultdict(list, values))
                for key, column in timed.items():
                    rows[key].append(column[row])
    count = 0
    for (_, number, _), columns in found.items():
        table = flatten(columns, reading)
        flags: dict[str, Mark] = dict.fromkeys(("dones", "terminateds", "truncateds"), "ends")
        for episode in episodes_by_marks(table, flags, reading) if number is None else [whole_episode(table, reading)]:
            episode.label, count = str(count), count + 1
            yield episode


def _unpacked(value: Any, reading: Reading) -> Any:
    if isinstance(value, list) and value and _is_packed(value[0]):
        return [_unpacked(row, reading) for row in value]
    if not _is_packed(value):
        return value
    stream, data = pa.input_stream(pa.py_buffer(base64.b64decode(value)), "lz4"), io.BytesIO()
    while block := stream.read(BLOCK_BYTES):
        reading.budget.spend(data.write(block))
    data.seek(0)
    if isinstance(column := plain(load_pickle(data, reading.budget.stored)), dict):
        raise SourceError("a compressed column is a dict of arrays, which is not read. Write it uncompressed.")
    return column


FORMAT = FileFormat(name="rllib", recognises=recognises, episodes=episodes)
