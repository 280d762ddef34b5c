"""Recipes and unfinished conversions that an earlier release wrote."""

import shutil
from pathlib import Path

import pytest
from conversion.sources import assert_holds, convert
from conversion.write_with_release import LENGTHS, SOURCES, actions

import rolloutstore as rs
from rolloutstore.ingest.compare import compare_with_source

TRUTH = [{"action": actions(episode)} for episode in range(len(LENGTHS))]


@pytest.fixture(params=[write.__name__ for write in SOURCES])
def folder(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("begun_by_version_2.zip"), tmp_path)
    return tmp_path / request.param


def test_its_recipe_reads_the_source(folder):
    assert "version = 1" in (folder / "recipe.toml").read_text()
    assert_holds(convert(folder / "source", recipe=folder / "recipe.toml"), TRUTH)


def test_its_conversion_goes_on(folder):
    with pytest.warns(rs.RolloutStoreWarning, match="unfinished"):
        assert 0 < len(rs.open(folder / "store")) < len(TRUTH)
    assert_holds(convert(folder / "source", folder / "store"), TRUTH)
    assert "bit for bit" in compare_with_source(folder / "store", folder / "source")
    assert_holds(convert(folder / "source", folder / "store"), TRUTH)
