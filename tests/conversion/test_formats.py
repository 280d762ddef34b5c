"""Named formats. written.zip holds what the libraries themselves wrote; see write_with_libraries.py."""

import base64
import json
import pickle
import shutil
import warnings
import zipfile
from pathlib import Path

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversion.sources import (
    assert_holds,
    convert,
    convert_listing,
    joined,
    made,
    pictures,
    refusal,
    save_pickle,
    transitions,
)
from conversion.write_with_libraries import CAPACITY, steps

from rolloutstore.ingest.compare import compare_with_source

ARCHIVE = zipfile.Path(Path(__file__).with_name("written.zip"))
BUFFERS = [path.name for path in ARCHIVE.iterdir() if "_" in path.name]


def written(name, folder):
    ARCHIVE.root.extractall(folder, [member for member in ARCHIVE.root.namelist() if member.startswith(name)])
    return folder / name


def played(count, environments, kept):
    """The episodes in the last `kept` steps, one environment after another."""
    obs, following, done, timeout = (
        np.stack(part, 1)[:, -kept:] for part in zip(*steps(count, environments), strict=True)
    )
    return [
        {"obs": obs[lane, rows], "next_obs": following[lane, rows], "terminated": (done & ~timeout)[lane, rows]}
        for lane in range(environments)
        for rows in np.split(np.arange(obs.shape[1]), np.flatnonzero(done[lane, :-1]) + 1)
    ]


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_gives_what_was_played_oldest_first(src, name):
    _, kind, count, environments = Path(name).stem.split("_")
    truth = played(int(count), int(environments), CAPACITY - (kind == "saving"))
    if kind == "dict":
        truth = [{"obs/place": e["obs"], "next_obs/place": e["next_obs"]} for e in truth]
    elif kind in ("saving", "sampled"):
        truth = [{"obs": e["obs"]} for e in truth]
    elif name.startswith("rllib_plain"):  # JSON has one kind of float
        truth = [e | {key: e[key].astype("f8") for key in ("obs", "next_obs")} for e in truth]
    elif kind == "dump":
        truth = [e | {"terminated": e["terminated"][:, None]} for e in truth]
    store = convert(written(name, src))
    assert_holds(store, truth)
    assert "bit for bit" in compare_with_source(store.path, src / name)


def test_a_buffer_inside_a_checkpoint(src):
    buffer = written("sb3_plain_53_2.pkl", src).read_bytes()
    protocol, body = buffer[:2], buffer[2:-1]
    # {"weights": 1.5, "buffer": ...}, spelled out because the buffer's classes are not installed
    (src / "checkpoint.pkl").write_bytes(protocol + b"(Vweights\nF1.5\nVbuffer\n" + body + b"d.")
    assert_holds(convert_listing(src / "checkpoint.pkl", "weights"), played(53, 2, CAPACITY))


def test_dopamine_loses_its_padding_and_what_checkpoints_share(src):
    assert_holds(convert(written("dopamine", src)), [{"obs": e["obs"]} for e in played(45, 1, 45)])
    for path in (src / "dopamine").glob("episode_end_indices*"):  # the public data lacks them
        path.unlink()
    assert_holds(convert(src), [{"obs": e["obs"]} for e in played(45, 1, 45)])


def test_dreamer_gives_each_workers_steps_without_the_unwritten_rows_of_its_last_chunk(src):
    store = convert(written("dreamerv3", src))
    assert sorted(e["image"][:].tolist() for e in store) == sorted(e["obs"].tolist() for e in played(24, 2, 24))


def test_robomimics_own_split_marks_its_demos(src):
    store = convert(written("robomimic.hdf5", src))
    assert [e["action"][0, 0] for e in store if e.meta["mask/valid"]] == [1, 10]


def test_a_tub_is_cut_at_deleted_records_and_new_sessions(src):
    store = convert(written("tub", src))
    assert [e["user/angle"][:].tolist() for e in store] == [[0, 1, 2], [5, 6, 7], list(range(8, 16))]
    assert all(np.allclose(e["obs"][:, 0, 0, 0], 10 * e["user/angle"][:], atol=2) for e in store)


@pytest.mark.parametrize("how", ["torch", "consolidated", "state_dict", "folder", "lazy", "list"])
def test_tensordicts_end_where_the_flags_under_next_do(src, how):
    import torch
    from tensordict import TensorDict, lazy_stack

    obs, following, done, timeout = (np.stack(part, 1) for part in zip(*steps(24, 2), strict=True))
    flags = {"done": done[..., None], "terminated": (done & ~timeout)[..., None]}
    outcome = {"observation": following, "reward": torch.ones(2, 24, 1), **flags}
    before = {name: flag & False for name, flag in flags.items()}
    batch = TensorDict({"observation": obs, "action": torch.ones(2, 24, 2), "next": outcome, **before}, [2, 24])
    rows = [row.clone() for row in batch]
    if how == "folder":
        batch.save(str(src / "rollout"))
    else:
        ways = {"consolidated": batch.consolidate, "state_dict": batch.state_dict, "lazy": lambda: lazy_stack(rows)}
        torch.save(ways[how]() if how in ways else rows if how == "list" else batch, src / "rollout.pt")
    store = convert(src)
    assert_holds(store, [e | {"terminated": e["terminated"][:, None]} for e in played(24, 2, 24)])
    assert "reward" in store.schema


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_gives_what_minari_reads(src, monkeypatch, storage):
    import minari
    from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(src))
    rng, buffers = np.random.default_rng(0), []
    for number, count in enumerate((4, 1, 6)):
        obs = {"grid": rng.random((count + 1, 2, 3), "f4"), "camera": pictures(rng, count + 1, (32, 32, 3))}
        flags = {"terminations": np.arange(count) == count - 1, "truncations": np.zeros(count, bool)}
        action = (rng.integers(0, 3, count), rng.integers(0, 3, (count, 2)))
        infos = {"pose": rng.random((count + 1, 2, 2))}
        buffers.append(EpisodeBuffer(number, 7, None, obs, action, rng.random(count), infos=infos, **flags))
    spaces = {
        "observation_space": Dict({"grid": Box(0, 1, (2, 3)), "camera": Box(0, 255, (32, 32, 3), np.uint8)}),
        "action_space": Tuple([Discrete(3), MultiDiscrete([3, 3])]),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = minari.create_dataset_from_buffers("walk/random-v0", buffers, data_format=storage, **spaces)
    truth = [
        {f"obs/{name}": rows for name, rows in e.observations.items()}
        | {f"action/_index_{index}": rows for index, rows in enumerate(e.actions)}
        | {"reward": e.rewards, "terminated": e.terminations, "infos/pose": e.infos["pose"]}
        for e in dataset
    ]
    store = convert(src)
    assert_holds(store, truth)
    assert (store.alignment, store[0].meta["seed"]) == ("obs_first", 7)
    assert json.loads(store.attrs["action_space"])["type"] == "Tuple"


@pytest.mark.parametrize("is_packed", [False, True])
def test_rllib_episodes_share_lines_and_span_them(src, is_packed):
    truth = [{k: e[k].astype("f8") for k in ("obs", "next_obs", "reward")} for e in transitions()]
    flat = joined([e | {"id": np.full(len(e["obs"]), 90 - i)} for i, e in enumerate(truth)])

    def written_as(rows):
        packed = base64.b64encode(lz4.frame.compress(pickle.dumps(rows))).decode()
        return packed if is_packed and rows.ndim > 1 else rows.tolist()

    with (src / "output.json").open("w") as file:
        for rows in (np.r_[0:4, 9:15], np.r_[4:9, 23:30], np.r_[15:23, 30:34]):
            names = {"obs": "obs", "new_obs": "next_obs", "rewards": "reward", "actions": "id", "eps_id": "id"}
            line = {name: written_as(flat[key][rows]) for name, key in names.items()}
            print(json.dumps({"type": "SampleBatch"} | line), file=file)
    assert_holds(convert(src), truth)


def test_dreamer_chunks_follow_their_links_and_not_their_names(src):
    lanes = [transitions((13, 6, 11)), transitions((4, 26))]
    for lane, episodes in enumerate(lanes):
        flat = joined([{"image": e["obs"], "reward": e["reward"], "is_first": np.roll(e["done"], 1)} for e in episodes])
        for chunk in range(3):
            own, following = (f"{'zyxw'[index]}{lane}" * 11 for index in (chunk, chunk + 1))
            rows = {key: value[10 * chunk : 10 * chunk + 10] for key, value in flat.items()}
            np.savez_compressed(src / f"20240101T0000{chunk}{lane}F000-{own}-{following}-10.npz", **rows)
    assert_holds(convert(src), [{"image": e["obs"]} for lane in lanes for e in lane])


def test_calvin_takes_the_listed_steps_and_their_language(src):
    frames = pictures(np.random.default_rng(0), 12, (20, 20, 3))
    for number, frame in enumerate(frames):
        np.savez(made(src / f"training/episode_{number + 95:07}.npz"), rgb_static=frame, actions=np.full(7, number))
    np.save(src / "training/ep_start_end_ids.npy", [[101, 106], [95, 98]])
    notes = {"language": {"ann": ["push it"], "task": ["push"]}, "info": {"indx": [(96, 97)]}}
    np.save(made(src / "training/lang_annotations/auto_lang_ann.npy"), notes)
    store = convert_listing(src, "episode_0000099.npz")
    assert_holds(store, [{"rgb_static": frames[:4]}, {"rgb_static": frames[6:]}])
    assert store[0]["language/ann"][:].tolist() == ["", "push it", "push it", ""]
    (src / "training/episode_0000103.npz").unlink()
    refusal(src, "episode_0000103.npz")


def test_a_tuple_for_each_step(src):
    (truth,) = transitions((9,))
    for t in range(9):
        save_pickle(src / f"{t}.pkl", tuple(rows[t] for rows in truth.values()))
    assert_holds(convert(src), [truth])


@pytest.mark.parametrize("name", ["run_{e}/{t}.pkl", "ep{e}_step{t}.pkl"])
def test_a_file_for_each_step(src, name):
    truth = [{"joints": e["obs"], "action": e["obs"] * 2} for e in transitions()]
    for e, episode in enumerate(truth):
        for t in range(len(episode["action"])):
            save_pickle(src / name.format(e=e, t=t), {key: rows[t] for key, rows in episode.items()})
    assert_holds(convert(src), truth)
    assert len(convert(src, boundaries="file")) == 34
    (src / name.format(e=1, t=5)).unlink()
    refusal(src, "step 5 is missing")


def test_a_dreamer_reward_moves_to_the_action_that_earned_it(src):
    step = np.tile(np.arange(4), 2)
    columns = {"vector": np.float32(step[:, None]), "action": np.int32([1, 2, 1, 0] * 2), "reward": np.float32(step)}
    flags = {"is_first": step == 0, "is_last": step == 3, "is_terminal": step == 3}
    np.savez(src / f"20260101T120000F000001-{'a' * 22}-{'b' * 22}-8.npz", **columns, **flags)
    store = convert(src)
    assert_holds(store, [{"reward": np.float32([1, 2, 3, 0])}] * 2)
    assert store.alignment == "obs_first"


def test_rllib_parquet_is_unpacked(src):
    def packed(array):
        return base64.b64encode(pa.compress(pickle.dumps(array), "lz4", asbytes=True)).decode()

    obs = np.random.default_rng(0).random((6, 4), np.float32)
    rows = {"eps_id": ["a1"] * 5, "obs": [*map(packed, obs[:-1])], "new_obs": [*map(packed, obs[1:])]}
    rows |= {"actions": [0, 1, 0, 1, 0], "rewards": [1.0] * 5, "terminateds": np.arange(5) == 4}
    pq.write_table(pa.table(rows), src / "0_000000_000000.parquet")
    assert_holds(convert(src), [{"obs": obs[:-1], "next_obs": obs[1:]}])


def test_a_later_run_recognises_formats_that_the_first_did_not_meet(src, tmp_path):
    buffer = written("sb3_plain_53_2.pkl", tmp_path)
    expected = convert(buffer)
    keys = {role: key for key, role in convert(buffer, dry_run=True).recipe.roles.items()}
    np.savez(src / "a.npz", **{keys.get(name, name): expected[0][name][:] for name in expected.schema})
    convert(src, tmp_path / "out")
    shutil.move(buffer, src / "b.pkl")
    assert len(convert(src, tmp_path / "out")) == 1 + len(expected)


def test_the_state_of_a_torchrl_buffer_gives_its_filled_rows(src):
    rows = np.arange(20.0)[:, None] * (np.arange(20) < 14)[:, None]
    following = {"observation": rows + 1, "reward": rows, "done": rows % 7 == 6}
    storage = {"_storage": {"observation": rows, "action": rows, "next": following}, "_len": 14}
    store = convert(save_pickle(src / "buffer.pkl", {"_storage": storage, "_writer": {"_cursor": 14}}))
    assert [len(episode) for episode in store] == [7, 7]
    assert store[1]["reward"][:].ravel().tolist() == list(range(7, 14))
