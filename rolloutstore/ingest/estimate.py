"""The size that a plan would take, from compressing a sample of it."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import cast

from rolloutstore.errors import SchemaError, SourceError
from rolloutstore.format.disk import folder_bytes
from rolloutstore.ingest.contract import Contract
from rolloutstore.ingest.journal import from_runs
from rolloutstore.ingest.plan import Plan, located, working_bytes
from rolloutstore.ingest.rows import Array, span
from rolloutstore.ingest.source import Source
from rolloutstore.ingest.survey import read_unit, signature_of
from rolloutstore.writing.new_segment import EpisodeData, SegmentBuilder

_SAMPLES = 4
_SAMPLE_BYTES = 8 << 20


def estimated_bytes(source: Source, contract: Contract, plan: Plan, skip: bool) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        builder, sampled = SegmentBuilder(Path(scratch, "sample"), contract.codecs(source.options.codec)), 0
        for number, pieces in enumerate(plan.segments[:: max(1, len(plan.segments) // _SAMPLES)][:_SAMPLES], 1):
            for piece in pieces:
                if sampled >= number * _SAMPLE_BYTES:
                    break
                try:
                    episodes = read_unit(piece.unit, source)
                    for episode in (episodes[index] for index in from_runs(piece.episodes)):
                        if sampled < number * _SAMPLE_BYTES:
                            size = working_bytes(contract, signature_of(episode), source.options)
                            length = min(episode.length, max(1, episode.length * _SAMPLE_BYTES // size))
                            where = located(source, piece.unit.name, episode.label)
                            builder.add(_start_of(contract.apply(episode, piece.unit.name, where), length))
                            sampled += size * length // episode.length
                except (SourceError, SchemaError):
                    if not skip:
                        raise
        return (
            plan.working_bytes * folder_bytes(builder.finish().directory) // max(1, sampled) if builder.episodes else 0
        )


def _start_of(episode: EpisodeData, length: int) -> EpisodeData:
    cut = episode.length - length
    columns = {name: span(cast(Array, rows), 0, rows.shape[0] - cut) for name, rows in episode.columns.items()}
    return replace(episode, length=length, columns=columns)
