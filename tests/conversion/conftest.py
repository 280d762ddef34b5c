import pytest


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


@pytest.fixture
def small_segments(monkeypatch):
    """A segment for every episode or two, so that small sources exercise the whole run."""
    monkeypatch.setattr("rolloutstore.ingest.plan.SEGMENT_BYTES", 700)
