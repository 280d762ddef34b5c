"""What a Loader has to know of Lightning and Accelerate, which tell such things only to a torch DataLoader."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rolloutstore.errors import ArgumentError


def _lightning_callers() -> Iterator[tuple[str, str]]:
    """The module and function of each call in Lightning's loops that led here, innermost first."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("lightning.pytorch.loops.", "pytorch_lightning.loops.")):
            yield module.rpartition(".")[2], frame.f_code.co_name


def is_fetching_early() -> bool:
    """Where Lightning knows no length, it takes a batch as it starts iterating, and then stays one ahead."""
    return ("fetchers", "__iter__") in _lightning_callers()


def refuse_resume_without_state() -> None:
    """For an endless Loader that is at its start when it is told of a later epoch."""
    if next(_lightning_callers(), ("", ""))[0] == "fit_loop":
        raise ArgumentError(
            "Lightning is past its first epoch, but has not loaded this endless Loader's state, so the same batches "
            "would come again. Pass Trainer(max_steps=...), and it loads the state from the checkpoint. With "
            "reload_dataloaders_every_n_epochs, return the same Loader each time."
        )


class _LastBatch:
    """What Accelerate reads of the DataLoader that is being iterated."""

    end_of_dataloader = True

    def __init__(self, remainder: int) -> None:
        self.remainder = remainder


@contextmanager
def last_batch(real_windows: int) -> Iterator[None]:
    """Meanwhile, Accelerate's `gather_for_metrics` keeps only so many rows, unless that is 0."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.is_initialized():
        yield
        return
    state, last = accelerate.GradientState(), _LastBatch(real_windows)
    state._add_dataloader(last)  # noqa: SLF001
    try:
        yield
    finally:
        state._remove_dataloader(last)  # noqa: SLF001
