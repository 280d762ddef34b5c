import os
import platform
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

from rolloutstore.kernel import backend

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def ordinary_priority():
    """Run as root, the AV1 encoder makes its caller a real-time thread, which would starve the other workers."""
    yield
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))


@pytest.fixture(params=["neon" if platform.machine().lower() in ("aarch64", "arm64") else "avx2", "portable", "numpy"])
def kernel(request):
    """Runs a test once with each kernel."""
    before = backend.name
    assert backend.native is not None, "the C kernel is not built: run `make test`"
    if backend.select(request.param) != request.param:
        pytest.skip("this CPU lacks the vector instructions")
    yield request.param
    backend.select(before)
