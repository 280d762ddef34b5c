"""The files, read with stock libraries and docs/format.md alone."""

import json
import zlib

import google_crc32c
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import tensorstore as ts
import zarr
from core_data import DTYPES, make_episodes, random_bits, same_bits, write

import rolloutstore as rs
from rolloutstore.format.manifest_document import with_checksum_header


def read_with_stock_libraries(root, name, open_zarr):
    """Each episode's history, steps and final row."""
    text = (root / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert google_crc32c.value(text[21:]) == int(manifest["crc32c"], 16)
    column = manifest["schema"]["columns"][name]
    for segment in manifest["segments"]:
        folder, place = root / "segments" / segment["name"], segment["columns"][name]
        if place["codec"] == "arrow":
            array = pa.ipc.open_file(folder / place["file"]).read_all()[place["field"]].combine_chunks()
            for _ in column["shape"]:
                array = array.flatten()
            rows = array.to_numpy(zero_copy_only=False).reshape(-1, *column["shape"])
        else:
            rows = open_zarr((folder / place["file"]).parent)
        lengths = pa.ipc.open_file(folder / "episodes.arrow").read_all()["length"].to_numpy()
        ends = np.cumsum(lengths + column["history"] + column["final"])
        assert len(rows) == ends[-1]
        yield from np.split(rows, ends[:-1])[segment["evicted_episodes"] :]


def with_zarr(path):
    return zarr.open_array(path, mode="r")[:]


def with_tensorstore(path):
    return ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result().read().result()


STOCK_READERS = [with_tensorstore] if zarr.__version__.startswith("2.") else [with_zarr, with_tensorstore]


@pytest.mark.parametrize("codec", ["auto", "lz4", "zstd", "raw"])
def test_every_dtype_round_trips_bit_for_bit(tmp_path, kernel, codec):
    rng = np.random.default_rng(0)
    shapes = {"scalar": (), "narrow": (3, 2), "wide": (37, 29)}
    episodes = [
        {
            f"{kind} {dtype}": random_bits(rng, dtype, (steps, *shape))
            for dtype in DTYPES
            for kind, shape in shapes.items()
        }
        for steps in (1, 45, 9)
    ]
    with rs.Writer(tmp_path / "s", codec=codec) as writer:
        for episode in episodes:
            writer.add(episode)
    store = rs.open(tmp_path / "s")
    store.verify()
    for name in episodes[0]:
        readers = [[store[i][name] for i in range(3)]]
        if kernel == "numpy":
            readers += [read_with_stock_libraries(store.path, name, stock) for stock in STOCK_READERS]
        for found in readers:
            assert all(same_bits(rows, episode[name]) for rows, episode in zip(found, episodes, strict=True)), name


@pytest.mark.parametrize("obs_shape", [(2,), (300, 100)])
def test_stock_readers_find_history_and_final_rows_after_eviction(tmp_path, obs_shape):
    episodes = make_episodes([5, 9, 1, 30, 7], final=True, history=3, obs_shape=obs_shape)
    store = write(tmp_path / "s", episodes, capacity=47)
    for stock in STOCK_READERS:
        for rows, episode in zip(read_with_stock_libraries(store.path, "obs", stock), episodes[1:], strict=True):
            assert same_bits(rows, np.concatenate([episode["history"]["obs"], episode["columns"]["obs"]]))


def test_polars_reads_the_arrow_files(tmp_path):
    episodes = make_episodes([4, 6])
    (folder,) = (write(tmp_path / "s", episodes).path / "segments").iterdir()
    assert pl.read_ipc(folder / "episodes.arrow")["task"].to_list() == ["task 0", "task 1"]
    steps = pl.read_ipc(folder / "steps.arrow")
    assert steps["terminated"].to_list() == [False] * 9 + [True]
    assert steps["reward"].to_list() == [r for episode in episodes for r in episode["columns"]["reward"]]


def test_auto_compresses_frames_and_leaves_noise_raw(tmp_path):
    noise = random_bits(np.random.default_rng(0), "u1", (20, 64, 64))
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"flat": noise // 255, "noise": noise})
    columns = json.loads((tmp_path / "s/manifest.json").read_text())["segments"][0]["columns"]
    assert (columns["flat"]["codec"], columns["noise"]["codec"]) == ("lz4", "raw")


@pytest.mark.parametrize(("noisy", "codec"), [(slice(200, 340), "lz4"), (slice(30, None), "raw")])
def test_auto_is_not_misled_by_one_spell_of_frames(tmp_path, noisy, codec):
    frames = np.zeros((340, 64, 64, 3), np.uint8)
    frames[noisy] = random_bits(np.random.default_rng(0), "u1", frames[noisy].shape)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"obs": frames})
    assert json.loads((tmp_path / "s/manifest.json").read_text())["segments"][0]["columns"]["obs"]["codec"] == codec
    assert same_bits(rs.open(tmp_path / "s")[0]["obs"], frames)


def depth_frames(noise, count=6):
    random, (y, x) = np.random.default_rng(0), np.mgrid[:150, :203]
    frames = 700 + 3 * y + np.abs(x - 90) + random.normal(0, noise, (count, 150, 203))
    return np.where((x - 50) ** 2 + (y - 60) ** 2 < 400, 0, frames).astype(np.uint16)


@pytest.mark.parametrize("open_zarr", STOCK_READERS)
def test_noisy_depth_is_exact_and_smaller_than_deflated(tmp_path, open_zarr):
    path, frames = tmp_path / "store", depth_frames(3)
    with rs.Writer(path) as writer:
        writer.add({"depth": frames})
    (shard,) = path.glob("segments/*/depth.zarr/c.*")
    assert shard.stat().st_size < len(zlib.compress(frames.tobytes()))
    assert np.array_equal(rs.Windows(rs.open(path))[:]["depth"][:, 0], frames)
    assert np.array_equal(next(read_with_stock_libraries(path, "depth", open_zarr)), frames)


def test_depth_that_auto_stored_in_three_ways_is_compacted_into_one_segment(tmp_path):
    path, episodes = tmp_path / "store", [depth_frames(3), depth_frames(0) * 0, depth_frames(9000)]
    for frames in episodes:
        with rs.Writer(path) as writer:
            writer.add({"depth": frames})

    def codecs():
        return [s["columns"]["depth"]["codec"] for s in json.loads((path / "manifest.json").read_text())["segments"]]

    assert codecs() == ["zstd", "lz4", "raw"]
    rs.compact(path)
    assert len(codecs()) == 1
    assert all(np.array_equal(e["depth"][:], frames) for e, frames in zip(rs.open(path), episodes, strict=True))


def test_any_text_is_safe_as_a_column_name(tmp_path):
    names = ["../../up", "Obs", "obs", "OBS", "steps", "episodes", "", "a\0b", "日本", "x" * 500, "con", "a.zarr"]
    columns = {name: np.full((3, 2000 if i % 2 else 2), i, np.uint8) for i, name in enumerate(names)}
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"action": [1, 2], **columns})
    episode = rs.open(tmp_path / "s")[0]
    assert all(same_bits(episode[name], rows) for name, rows in columns.items())
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (b'"version":3', b'"version":7', "version 7"),
        (b'"features":[]', b'"features":["video"]', "video"),
        (b'"codec":"arrow"', b'"codec":"lzma"', "lzma"),
    ],
)
def test_what_a_later_release_wrote_is_refused_by_name(tmp_path, old, new, named):
    path = write(tmp_path / "s", make_episodes([3])).path / "manifest.json"
    path.write_bytes(with_checksum_header(b"{" + path.read_bytes()[21:].replace(old, new)))
    with pytest.raises(rs.UnsupportedFormatError, match=named):
        rs.open(tmp_path / "s")
