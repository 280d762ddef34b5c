"""Each file format gives back the arrays that its own library wrote."""

import array
import bz2
import collections
import dataclasses
import gzip
import json
import lzma
import os
import pickle
import subprocess
import sys

import h5py
import joblib
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversion.sources import (
    assert_holds,
    convert,
    convert_listing,
    joined,
    make_episodes,
    objects,
    refusal,
    save_pickle,
    steps_of,
    transitions,
    with_flag,
    zarr_group,
)
from PIL import Image

EPISODES = make_episodes()
FLAGGED = with_flag(EPISODES)
Transition = collections.namedtuple("Transition", "state action reward next_state done")


@dataclasses.dataclass
class Trajectory:
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray


@dataclasses.dataclass(slots=True)
class Slotted:
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray


class Buffer(list):
    pass


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", ">f8"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_keeps_every_bit(src, dtype, save):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 96 * np.dtype(dtype).itemsize, "u1")
    obs = bits.view(dtype).reshape(8, 3, 4)
    save(src / "a.npz", obs=obs, other=np.asfortranarray(obs), reward=np.zeros(8))
    native = obs.astype(obs.dtype.newbyteorder("="))
    assert_holds(convert(src), [{"obs": native, "other": native}])


def test_arrays_larger_than_a_block_stream_in_order(src):
    obs = np.random.default_rng(0).integers(0, 3, (300, 200, 200), "u1")
    done = np.isin(np.arange(300), (6, 150, 151, 170))
    np.savez_compressed(src / "flat.npz", obs=obs, done=done)
    assert_holds(convert(src), [{"obs": part} for part in np.split(obs, [7, 151, 152, 171])])


def test_npy_of_a_dict_of_objects_and_of_records(src):
    np.save(src / "1.npy", EPISODES[0])
    np.save(src / "2.npy", objects(steps_of(EPISODES[1:2])))
    records = np.zeros(11, [("obs", "f4", 4), ("action", "f4", 2), ("reward", "f8")])
    for name, rows in EPISODES[2].items():
        records[name] = rows
    np.save(src / "3.npy", records)
    assert_holds(convert(src), EPISODES)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("wrap", [dict, collections.OrderedDict, Trajectory])
def test_pickle_protocols(src, protocol, wrap):
    save_pickle(src / "a.pkl", Buffer(wrap(**episode) for episode in EPISODES), protocol)
    assert_holds(convert(src), EPISODES)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_named_tuples_in_a_deque(src, protocol):
    truth = transitions()
    steps = (Transition(s["obs"], s["action"], s["reward"], s["next_obs"], s["done"]) for s in steps_of(truth))
    save_pickle(src / "a.pkl", collections.deque(steps, maxlen=1000), protocol)
    assert_holds(convert(src), truth)


def test_classes_need_not_be_installed(src):
    data = pickle.dumps([Slotted(**episode) for episode in EPISODES], 2)
    (src / "a.pkl").write_bytes(data.replace(Slotted.__module__.encode(), b"their_lab.buffers"))
    assert_holds(convert(src), EPISODES)


def test_numpy_1_and_python_2_pickles(src):
    (src / "1.pkl").write_bytes(pickle.dumps(EPISODES[0], 2).replace(b"numpy._core", b"numpy.core"))
    obs = np.array([[1.5, -2], [300, 4e-9], [5, 6]], "<f4")
    python_2 = (
        b"\x80\x02}U\x03obscnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x03K\x02\x86cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89U\x18" + obs.tobytes() + b"tbsU\x04nameU\x05caf\xc3\xa9s."
    )
    (src / "2.pkl").write_bytes(python_2)
    assert_holds(convert(src / "1.pkl"), EPISODES[:1])
    store = convert(src / "2.pkl")
    assert_holds(store, [{"obs": obs}])
    assert store[0].meta == {"name": "café"}


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_memory_orders_and_records(src, protocol):
    cube = np.arange(120.0).reshape(5, 2, 3, 4)
    records = np.array([(1, 2.5)] * 5, [("x", "<i2"), ("y", ">f4")])
    episode = {"obs": np.asfortranarray(cube), "turned": cube.transpose(0, 2, 1, 3), "reward": np.ones(5)}
    save_pickle(src / "a.pkl", {**episode, "pose": records}, protocol)
    assert_holds(convert(src), [{**episode, "pose/x": np.ones(5, "i2"), "pose/y": np.full(5, 2.5, "f4")}])


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), ("", gzip)])
def test_compressed_pickles(src, suffix, module):
    (src / f"a.pkl{suffix}").write_bytes(module.compress(pickle.dumps(EPISODES)))
    assert_holds(convert(src), EPISODES)


def test_first_bytes_tell_the_format_of_files_without_a_usual_suffix(src):
    (src / "1").write_bytes(pickle.dumps(EPISODES[0]))
    (src / "2.gz").write_bytes(gzip.compress(pickle.dumps(EPISODES[1])))
    for name in ("3.dat", "4.npz.tmp"):
        with (src / name).open("wb") as file:
            np.savez(file, **EPISODES[2])
    (src / "LICENSE").write_text("MIT")
    assert_holds(convert_listing(src, "4.npz.tmp"), EPISODES)


def test_repeated_dumps_into_one_file(src):
    (src / "a.pkl").write_bytes(b"".join(map(pickle.dumps, EPISODES)))
    assert_holds(convert(src), EPISODES)


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "lzma", "xz", "lz4"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_joblib(src, compress, protocol):
    ragged = {name: objects([episode[name] for episode in EPISODES]) for name in ("obs", "action")}
    ragged["reward"] = [episode["reward"] for episode in EPISODES]
    joblib.dump(ragged, src / "a.joblib", compress, protocol)
    assert_holds(convert(src), EPISODES)


@pytest.mark.parametrize("dump", [pickle.dump, joblib.dump])
def test_bfloat16_of_numpy_keeps_its_values(src, dump):
    rows = (np.arange(10) / 4).astype(pytest.importorskip("ml_dtypes").bfloat16)
    with (src / "run.pkl").open("wb") as file:
        dump({"obs": rows, "reward": list(rows)}, file)
    assert_holds(convert(src), [{"obs": np.float32(rows), "reward": np.float32(rows)}])


@pytest.mark.parametrize("protocol", [2, 4])
def test_pickled_pictures_and_arrays_of_the_standard_library(src, protocol):
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 24, 3), np.uint8)
    indexed = [Image.fromarray(frame).quantize(8) for frame in frames]
    content = {"obs": list(map(Image.fromarray, frames)), "map": indexed}
    truth = {"obs": frames, "map": np.stack([image.convert("RGB") for image in indexed])}
    for code in "bHiqfd":
        content[f"of_{code}"] = [array.array(code, [step, 7]) for step in range(6)]
        truth[f"of_{code}"] = np.array([[step, 7] for step in range(6)], code)
    assert_holds(convert(save_pickle(src / "run.pkl", content, protocol)), [truth])


def test_the_innards_of_other_libraries_arrays_are_not_taken_for_rows(src):
    for rows in (pa.array(np.arange(6.0)), pytest.importorskip("scipy.sparse").csr_matrix(np.eye(6))):
        refusal(save_pickle(src / "run.pkl", {"obs": rows, "action": np.arange(6)}), "'obs'", "NumPy array")


def test_torch_views_that_only_note_their_sign(src):
    import torch

    conjugate, other = (torch.complex(torch.arange(6.0), torch.arange(6.0) + 1).conj() for _ in range(2))
    torch.save({"obs": conjugate, "action": other.imag}, src / "run.pt")
    truth = {"obs": torch.view_as_real(conjugate.resolve_conj()).numpy(), "action": -np.arange(1, 7, dtype="f4")}
    assert_holds(convert(src), [truth])


def test_no_file_runs_code(src, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_pickle(src / "1.pkl", {**EPISODES[0], "trap": Trap()})
    np.savez(src / "2.npz", **EPISODES[1], trap=objects([Trap()]))
    group = zarr_group(src / "3.zarr")
    for name, rows in EPISODES[2].items():
        group[name] = rows
    (src / "3.zarr/trap").mkdir()
    metadata = json.loads((src / "3.zarr/reward/.zarray").read_text())
    metadata |= {"compressor": None, "filters": [numcodecs.Pickle().get_config()]}
    (src / "3.zarr/trap/.zarray").write_text(json.dumps(metadata))
    (src / "3.zarr/trap/0").write_bytes(pickle.dumps(Trap()))
    refusal(src, "3.zarr", "--drop trap")
    assert_holds(convert(src, drop="trap"), EPISODES)
    assert not (tmp_path / "ran").exists()


def test_torch_files_convert_without_importing_torch(src, tmp_path):
    import torch

    def tensors(episode):
        wide = torch.from_numpy(np.concatenate([episode["obs"], episode["action"]], axis=1).T.copy()).T
        steps = len(wide)
        return {
            "obs": wide[:, :4],
            "action": torch.nn.Parameter(wide[:, 4:]),
            "reward": torch.from_numpy(episode["reward"]),
            "half": torch.arange(steps, dtype=torch.bfloat16) / 4,
            "count": torch.tensor(7, dtype=torch.int16).expand(steps),
        }

    torch.save(tensors(EPISODES[0]), src / "1.pt")
    torch.save(tensors(EPISODES[1]), src / "2.pth", _use_new_zipfile_serialization=False)
    save_pickle(src / "3.pkl", tensors(EPISODES[2]))
    script = "import sys, rolloutstore as rs; rs.convert(*sys.argv[1:], workers=1); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, src, tmp_path / "out"], check=True, capture_output=True)
    truth = [
        {**e, "half": np.arange(len(e["obs"]), dtype="f4") / 4, "count": np.full(len(e["obs"]), 7, "i2")}
        for e in EPISODES
    ]
    assert_holds(convert(src, tmp_path / "out"), truth)


def test_flat_hdf5_ends_on_terminals_and_timeouts(src):
    flat = joined(EPISODES)
    with h5py.File(src / "d4rl.hdf5", "w") as file:
        file["observations"], file["actions"], file["rewards"] = flat.values()
        file["terminals"], file["timeouts"] = np.arange(34) == 8, np.arange(34) == 22
        file["infos/qpos"] = flat["obs"] * 2
        file["metadata/policy/weight"] = np.zeros((300, 300))
        file.attrs["env"] = "Hopper"
    store = convert_listing(src, "weight")
    assert_holds(store, [{**episode, "infos/qpos": episode["obs"] * 2} for episode in EPISODES])
    assert store[1]["truncated"][-1] and store[0]["terminated"][-1] and not store[2]["terminated"][-1]
    assert store.attrs == {"env": "Hopper"}


def test_hdf5_follows_no_link_to_another_file(src, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["private"] = np.arange(10.0)
    with h5py.File(src / "run.h5", "w") as file:
        file["obs"], file["outer"] = np.arange(10.0), h5py.ExternalLink(tmp_path / "other.h5", "/")
        file["through"], file["copy"] = h5py.SoftLink("/outer/private"), h5py.SoftLink("/obs")
    refusal(src, "'through'", "link to another file", drop="outer")
    assert set(convert(src, drop=["outer", "through"]).schema) == {"obs", "copy"}


def test_hdf5_with_a_group_per_episode(src):
    with h5py.File(src / "demos.h5", "w") as file:
        for number, episode in zip((1, 2, 10), EPISODES, strict=True):
            group = file.create_group(f"data/demo_{number}")
            group["obs/joints"], group["actions"], group["rewards"] = episode.values()
            group["states"], group["dones"] = episode["obs"] + 1, np.arange(len(episode["obs"])) > 4
            group.attrs["seed"] = np.uint64(2**63 + 1) if number == 2 else number
        file["mask/train"] = np.array([b"demo_1", b"demo_10"])
    store = convert(src)
    assert_holds(store, [{"obs/joints": e["obs"], "action": e["action"], "states": e["obs"] + 1} for e in EPISODES])
    assert store.episodes["seed"].to_pylist() == [1, 2**63 + 1, 10]
    assert store.episodes["mask/train"].to_pylist() == [True, False, True]
    assert store[2].source == "demos.h5#demo_10"


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_with_episode_ends(src, version):
    group = zarr_group(src / "replay.zarr", version)
    for name, rows in joined(EPISODES).items():
        group.zeros(name=f"data/{name}", shape=rows.shape, dtype=rows.dtype, chunks=(5, *rows.shape[1:]))[:] = rows
    group["meta/episode_ends"] = np.array([9, 23, 34])
    (src / "replay.zarr/data/.DS_Store").write_bytes(b"x")
    assert_holds(convert(src), EPISODES)
    assert_holds(convert(src / "replay.zarr"), EPISODES)


def test_parquet(src):
    flat = joined(EPISODES)
    frames = np.arange(34 * 6, dtype="u1").reshape(34, 2, 3)
    table = {
        "episode_index": np.repeat([0, 1, 2], [9, 14, 11]),
        "obs": pa.FixedSizeListArray.from_arrays(flat["obs"].ravel(), 4),
        "action": pa.array(list(flat["action"])),
        "reward": flat["reward"],
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(frames),
        "note": ["a", "b"] * 17,
    }
    pq.write_table(pa.table(table), src / "steps.parquet", row_group_size=8)
    store = convert(src)
    assert_holds(store, [{**e, "image": f} for e, f in zip(EPISODES, np.split(frames, [9, 23]), strict=True)])
    assert store[1]["note"][:2].tolist() == ["b", "a"]


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.pkl", "a.pkl.gz", "a.h5", "a.parquet"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_empty_and_cut_off_files_are_named(src, name, kept):
    path = src / name
    if name == "a.npz":
        np.savez(path, **FLAGGED[0])
    elif name == "a.npy":
        np.save(path, np.zeros((100, 4)))
    elif name == "a.h5":
        with h5py.File(path, "w") as file:
            file.update(FLAGGED[0])
    elif name == "a.parquet":
        pq.write_table(pa.table({"reward": np.ones(50)}), path)
    else:
        path.write_bytes((gzip.compress if "gz" in name else bytes)(pickle.dumps(FLAGGED)))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    refusal(src, name, "cut off" if kept else "empty")


def test_a_flipped_bit_in_an_npz_is_found(src):
    np.savez(src / "a.npz", obs=np.zeros((50, 400)), reward=np.zeros(50))
    data = bytearray((src / "a.npz").read_bytes())
    data[100_000] ^= 1
    (src / "a.npz").write_bytes(data)
    refusal(src, "a.npz", "corrupt")


def test_damage_found_at_the_end_of_a_long_array_is_not_skipped(src):
    np.savez(src / "a.npz", obs=np.zeros((100, 100_000), "u1"), done=np.arange(100) % 10 == 9)
    data = bytearray((src / "a.npz").read_bytes())
    data[5_000] ^= 1
    (src / "a.npz").write_bytes(data)
    refusal(src, "a.npz", "corrupt", "cannot be skipped", on_error="skip")


def test_tensors_with_permuted_axes_are_not_flattened(src):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(60.0).reshape(10, 2, 3).transpose(0, 2, 1))
    pq.write_table(pa.table({"obs": tensors, "action": np.arange(10)}), src / "run.parquet")
    refusal(src, "'obs'", "contiguous")


def test_parquet_arrays_are_read_across_row_groups(src):
    rows = np.arange(3000.0).reshape(1000, 3)
    columns = {"obs": pa.FixedSizeListArray.from_arrays(rows.ravel(), 3), "episode": np.arange(1000) // 250}
    pq.write_table(pa.table(columns), src / "run.parquet", row_group_size=70)
    assert_holds(convert(src), [{"obs": own} for own in np.split(rows, 4)])


def test_a_table_with_rllibs_names_and_nested_observations(src):
    steps = [{"obs": {"x": step / 2}, "eps_id": 1, "rewards": 1.0 * step} for step in range(10)]
    pq.write_table(pa.Table.from_pylist(steps), src / "run.parquet")
    assert_holds(convert(src), [{"obs/x": np.arange(10) / 2, "reward": np.arange(10.0)}])


def test_hdf5_whose_dtype_is_an_array(src):
    rows = np.arange(18, dtype="f4").reshape(6, 3)
    with h5py.File(src / "run.h5", "w") as file:
        file.create_dataset("obs", (6,), np.dtype(("f4", (3,))))[...] = rows
    assert_holds(convert(src), [{"obs": rows}])


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_an_evenly_spaced_index_of_pandas_is_a_column(src, suffix):
    frame = pd.DataFrame({"obs": np.arange(6.0)}, pd.RangeIndex(100, 160, 10, name="position"))
    getattr(frame, f"to_{suffix}")(src / f"run.{suffix}")
    assert_holds(convert(src), [{"obs": np.arange(6.0), "position": np.arange(100, 160, 10)}])
