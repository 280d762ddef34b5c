import os

import pytest


@pytest.fixture(autouse=True)
def no_real_fsync(monkeypatch):
    """No power is cut here, so waiting for the disk would only cost time. fault_disk models what it keeps."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
