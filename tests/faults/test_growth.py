"""Work that must not grow with the store is counted here, not timed. Pages are what keeps a commit's cost flat."""

import json

import numpy as np
import pytest
from faults.fault_data import add_columns, contents, files_of, flip, keys_of, leftovers, write

import rolloutstore as rs
from rolloutstore.computing import job
from rolloutstore.format import disk, manifest, manifest_document
from rolloutstore.writing import compaction, garbage
from rolloutstore.writing import writer as writer_module


@pytest.fixture(autouse=True)
def many_segments(monkeypatch):
    monkeypatch.setattr(manifest, "PAGE_SEGMENTS", 4)
    monkeypatch.setattr(writer_module, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(compaction, "_AUTOMATIC_BYTES", 1)


@pytest.mark.parametrize("change", [lambda path: write(path, [[0]], capacity=len(rs.open(path)) * 7 // 2), add_columns])
def test_entries_written_and_checked_for_each_commit_do_not_grow(tmp_path, monkeypatch, change):
    costs = []
    for count in (24, 96):
        path, written, checked = write(tmp_path / str(count), [range(count)]), [], []
        with monkeypatch.context() as patch:
            for owner, name, calls in ((disk, "write_durably", written), (manifest_document, "check_segment", checked)):
                real = getattr(owner, name)
                patch.setattr(owner, name, lambda *a, real=real, calls=calls: calls.append(a) or real(*a))
            change(path)
        commits = sum(file.name == "manifest.json.new" for file, _ in written)
        costs.append(np.array([sum(data.count(b"first_id") for _, data in written), len(checked)]) / commits)
    assert (costs[1] < 1.5 * costs[0]).all()


def test_add_columns_commits_many_quick_segments_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_COMMITS", 4)
    monkeypatch.setattr(job, "_UNCOMMITTED_SECONDS", 1e9)
    before = manifest.read_manifest(path := write(tmp_path / "s", [range(22)])).generation
    assert contents(add_columns(path)) == {key: (key, 1) for key in range(22)}
    assert manifest.read_manifest(path).generation == before + 2 + 4  # to begin and to publish, and the segments


def test_a_paged_store_is_read_afresh_changed_and_compacted(tmp_path):
    path = write(tmp_path / "s", [range(21)])
    rs.open(add_columns(path).path).delete([2, 9, 20])
    manifest._remembered.clear()
    document = json.loads((path / "manifest.json").read_bytes())
    listed = [entry for page in document["pages"] for entry in json.loads((path / "pages" / page["file"]).read_bytes())]
    expected = {key: (key, 1) for key in range(20) if key not in (2, 9)}
    assert [entry["first_id"] for entry in listed + document["segments"]] == list(expected)
    assert len(document["segments"]) < 8 and contents(rs.open(path)) == expected
    rs.compact(path, grace=0)
    assert contents(rs.open(path)) == expected and not leftovers(path) and not files_of(path / "pages")


@pytest.mark.parametrize("which", ["*segments.json", "*.copy.json"])
def test_a_damaged_page_costs_nothing(tmp_path, which):
    path = write(tmp_path / "s", [range(12)])
    page = min((path / "pages").glob(which))
    flip(page, 30)
    damaged = page.read_bytes()
    manifest._remembered.clear()
    with pytest.raises(rs.CorruptStoreError, match=page.name):
        rs.open(path).verify()
    report = rs.repair(path)
    assert (report.folder / "pages" / page.name).read_bytes() == damaged and len(report.damage) == 1
    rs.open(path).verify()
    assert keys_of(rs.open(path)) == list(range(12))


def test_a_reader_whose_page_was_collected_reads_the_manifest_again(tmp_path, monkeypatch):
    path, read_page = write(tmp_path / "s", [range(12)]), manifest._read_page

    def delete_first(*arguments):
        monkeypatch.setattr(manifest, "_read_page", read_page)
        garbage.collect(rs.open(path).delete(0).path, 0)
        return read_page(*arguments)

    manifest._remembered.clear()
    monkeypatch.setattr(manifest, "_read_page", delete_first)
    assert keys_of(rs.open(path)) == list(range(1, 12))


@pytest.mark.parametrize("where", ["column", "value"])
def test_text_counts_towards_the_size_of_a_segment(tmp_path, monkeypatch, where):
    for module, name in ((writer_module, "SEGMENT_BYTES"), (compaction, "_AUTOMATIC_BYTES")):
        monkeypatch.setattr(module, name, 100_000)
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(60):
            text = f"{number:>20000}"
            writer.add({"x": [text if where == "column" else ""]}, meta={"y": text if where == "value" else ""})
            if number >= 20:
                writer.commit()
    sizes = [
        sum(file.size for file in entry.files.values()) for entry in manifest.read_manifest(tmp_path / "s").segments
    ]
    assert max(sizes) < 125_000 and len(sizes) < 30
