"""This process's place in a distributed run, and its share of the machine."""

import os

import torch.distributed

from rolloutstore.errors import ArgumentError
from rolloutstore.store.arguments import whole_number

_MOST_THREADS = 8


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        world_size = torch.distributed.get_world_size() if world_size is None else world_size
        rank = (torch.distributed.get_rank() if world_size > 1 else 0) if rank is None else rank
    elif world_size is None and _from_environment("WORLD_SIZE") > 1:
        raise ArgumentError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but torch.distributed is not set up, so every rank would get "
            "the same batches. Call init_process_group first, or pass rank and world_size."
        )
    world_size = 1 if world_size is None else whole_number("world_size", world_size, 1)
    if rank is None and world_size > 1:
        raise ArgumentError(f"world_size is {world_size}, but this process's rank is unknown. Pass rank too.")
    rank = 0 if rank is None else whole_number("rank", rank, 0)
    if rank >= world_size:
        raise ArgumentError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return rank, world_size


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(_MOST_THREADS, cores // _from_environment("LOCAL_WORLD_SIZE")))


def _from_environment(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return max(1, int(text)) if text.isdecimal() else 1
