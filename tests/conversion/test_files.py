"""Archives, MATLAB, JAX, unreadable parts, and pictures as cameras and tools save them."""

import io
import json
import pickle
import shutil
import sys
import tarfile
import types

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import tifffile
from conversion.sources import (
    assert_holds,
    convert,
    convert_listing,
    make_episodes,
    objects,
    pictures,
    refusal,
    save_frames,
    save_npzs,
    save_pickle,
    zarr_group,
)
from PIL import Image, ImageFile

from rolloutstore.ingest.compare import compare_with_source

EPISODES = make_episodes()
FRAMES = pictures(np.random.default_rng(0), 6)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_read_as_its_folder(src, tmp_path, kind):
    folder = save_npzs(tmp_path / "runs", EPISODES)
    archive = shutil.make_archive(str(src / "runs"), kind, tmp_path, "runs")
    for source in (src, src / archive, src):
        assert_holds(convert(source, tmp_path / "out"), EPISODES)
    assert "bit for bit" in compare_with_source(tmp_path / "out", src)
    shutil.move(folder, src)
    assert_holds(convert_listing(src, "runs."), EPISODES)


def test_an_archive_cannot_write_outside_its_folder_and_its_faults_are_named(src):
    for name, words in (("../a.npz", ["outside"]), ("a.npz", ["runs.tar/a.npz", "empty"])):
        with tarfile.open(src / "runs.tar", "w") as archive:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        refusal(src, *words)


def test_matlab_files(src):
    scipy.io.savemat(src / "1.mat", EPISODES[0], do_compression=True)
    scipy.io.savemat(src / "2.mat", {"trials": objects(EPISODES[1:2] * 2)[:1]})
    with h5py.File(src / "3.mat", "w", userblock_size=512) as file:
        file.update({name: np.atleast_2d(rows.T) for name, rows in EPISODES[2].items()})
    with (src / "3.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_holds(convert(src), EPISODES)


def test_pickled_jax_arrays(src, monkeypatch):
    import ml_dtypes

    def _reconstruct_array():
        raise AssertionError

    class Array:
        def __init__(self, value):
            self.value = value

        def __reduce__(self):
            return _reconstruct_array, (*self.value.__reduce__(), {"weak_type": False})

    _reconstruct_array.__module__, _reconstruct_array.__qualname__ = "jax._src.array", "_reconstruct_array"
    for name in ("jax", "jax._src", "jax._src.array"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(_reconstruct_array=_reconstruct_array))
    half = np.arange(9, dtype="f4") / 4
    save_pickle(src / "a.pkl", {k: Array(v) for k, v in (EPISODES[0] | {"h": half.astype(ml_dtypes.bfloat16)}).items()})
    assert_holds(convert(src), [EPISODES[0] | {"h": half}])


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.parquet", "a.csv", "a.pkl", "a.zip", "0.png", "a.gif"])
def test_a_git_lfs_pointer_is_named(src, name):
    (src / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 99\n")
    refusal(src, name, "git lfs pull")


def test_an_unreadable_array_can_be_dropped(src):
    with h5py.File(src / "a.h5", "w") as file:
        file.update(EPISODES[0] | {"camera": h5py.SoftLink("/gone")})
    group = zarr_group(src / "b.zarr")
    for name, rows in (EPISODES[0] | {"camera": np.ones(9)}).items():
        group[name] = rows
    described = src / "b.zarr/camera/.zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"compressor": {"id": "homemade"}}))
    for name, cause in (("a.h5", "link to nothing"), ("b.zarr", "homemade")):
        refusal(src / name, "'camera'", cause, "--drop camera")
        assert_holds(convert(src / name, drop="camera"), EPISODES[:1])


@pytest.mark.parametrize(("dtype", "shape"), [("u2", (6, 7, 3)), ("u2", (6, 7)), ("u4", (6, 7)), ("f4", (6, 7))])
def test_a_tiff_keeps_its_bits(src, dtype, shape):
    frames = np.random.default_rng(0).integers(0, 2**32, (3, *shape)).astype(dtype)
    for number, frame in enumerate(frames):
        tifffile.imwrite(src / f"{number}.tif", frame, photometric="rgb" if len(shape) > 2 else "minisblack")
    assert_holds(convert(src), [{"obs": frames}])


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_frames_are_turned_as_their_exif_orientation_says(src, suffix):
    exif = Image.Exif()
    exif[274] = 6
    for number, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(
            src / f"{number}.{suffix}", exif=exif, lossless=True, quality=100, subsampling=0
        ) if suffix != "tif" else Image.fromarray(frame).save(src / f"{number}.tif", exif=exif)
    assert np.allclose(convert(src)[0]["obs"][:], np.rot90(FRAMES, -1, (1, 2)), atol=5)


def test_a_cut_off_jpeg_is_refused_whatever_pillow_is_told(src, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = save_frames(src, FRAMES, "{}.jpg") / "3.jpg"
    path.write_bytes(path.read_bytes()[:-40])
    refusal(src, "3.jpg", "cut off")


@pytest.mark.parametrize("how", ["padded", "strings", "varying", "pickle", "parquet"])
def test_images_inside_other_files(src, how):
    files = [(save_frames(src.parent / "frames", FRAMES) / f"{t}.png").read_bytes() for t in range(6)]
    columns = {"camera": files, "reward": np.ones(6)}
    if how == "pickle":
        (src / "a.pkl").write_bytes(pickle.dumps(columns))
    elif how == "parquet":
        pq.write_table(pa.table(columns), src / "a.parquet")
    else:
        with h5py.File(src / "a.h5", "w") as file:
            file["reward"], padded = columns["reward"], np.array(files, "S900")
            if how == "varying":
                file.create_dataset("camera", (6,), h5py.vlen_dtype("u1"))[:] = [np.frombuffer(f, "u1") for f in files]
            else:
                file["camera"] = padded if how == "strings" else padded.view("u1").reshape(6, -1)
    assert_holds(convert(src), [{"camera": FRAMES}])


def test_bgr(src):
    np.savez(src / "a.npz", top=FRAMES, wrist=FRAMES.transpose(0, 3, 1, 2), reward=np.ones(6))
    assert_holds(convert(src, bgr="top"), [{"top": FRAMES[..., ::-1], "wrist": FRAMES.transpose(0, 3, 1, 2)}])
    assert_holds(convert(src, bgr=True), [{"wrist": FRAMES[..., ::-1].transpose(0, 3, 1, 2)}])
    refusal(src, "no colour pictures", error=ValueError, bgr="reward")


def test_trimming_the_start_makes_the_ends_meet(src):
    frames, episode = pictures(np.random.default_rng(0), 25), make_episodes((9,), final=True)[0]
    np.savez(save_frames(src, frames) / "data.npz", **episode)
    assert_holds(convert(src, trim="start"), [episode | {"image": frames[-10:]}])


def test_a_named_encoding(src):
    (src / "a.csv").write_bytes("task,reward\nоткрой дверь,1\nзакрой,2\n".encode("cp1251"))
    assert "`encoding`" in str(convert(src, dry_run=True))
    assert convert(src, encoding="cp1251")[0]["task"][:].tolist() == ["открой дверь", "закрой"]
