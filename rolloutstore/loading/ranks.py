"""This process's place in a distributed run, and its share of the machine."""

import os
import sys

from rolloutstore.arguments import whole_number
from rolloutstore.errors import ArgumentError
from rolloutstore.platform import usable_cores

_MOST_THREADS = 8


def process_group() -> tuple[int, int] | None:
    """Its rank and world size. There can be none unless torch has been imported."""
    group = sys.modules.get("torch.distributed")
    exists = group and group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if group and exists else None


def check_alone(world_size: int) -> None:
    """For a Loader that has found its world size by itself: no copy of it may serve the same batches elsewhere."""
    worker = (data := sys.modules.get("torch.utils.data")) and data.get_worker_info()
    if worker and worker.num_workers > 1:
        raise ArgumentError(
            "This Loader is in a DataLoader's worker, so every worker would get the same batches. It reads on threads "
            "of its own: iterate it directly, or give the DataLoader the Windows. Or pass each worker a rank and "
            "world_size."
        )
    if world_size > 1 or process_group():
        return
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    for name in ("WORLD_SIZE", tasks, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if (count := _from_environment(name)) > 1:
            raise ArgumentError(
                f"{name} is {count}, but torch.distributed is not set up, so every rank would get the same batches. "
                "Call init_process_group first, or pass rank and world_size. If this process trains by itself, pass "
                "world_size=1."
            )


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if group := process_group():
        world_size = group[1] if world_size is None else whole_number("world_size", world_size, 1)
        rank = (group[0] if world_size > 1 else 0) if rank is None else rank
    world_size = 1 if world_size is None else whole_number("world_size", world_size, 1)
    if rank is None and world_size > 1:
        raise ArgumentError(f"world_size is {world_size}, but this process's rank is unknown. Pass rank too.")
    rank = 0 if rank is None else whole_number("rank", rank, 0)
    if rank >= world_size:
        raise ArgumentError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return rank, world_size


def default_threads() -> int:
    return max(1, min(_MOST_THREADS, usable_cores() // _from_environment("LOCAL_WORLD_SIZE")))


def _from_environment(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return max(1, int(text)) if text.isdecimal() else 1
