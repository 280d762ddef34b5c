"""Rows of changing length convert from every kind of file that can hold them."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversion.sources import (
    convert,
    joined,
    made,
    make_episodes,
    objects,
    refusal,
    save_json,
    save_pickle,
    with_flag,
)

import rolloutstore as rs
from rolloutstore.ingest.compare import compare_with_source

EPISODES = make_episodes()
RNG = np.random.default_rng(1)
CLOUDS = [[RNG.integers(0, 999, (n, 3)) / 8 for n in RNG.permutation(len(e["reward"]))] for e in EPISODES]
ALL = [cloud for clouds in CLOUDS for cloud in clouds]


def assert_clouds(store, wanted=CLOUDS, name="points"):
    assert store.schema[name].shape == (None, *wanted[0][1].shape[1:])
    found = [[(row.shape, row.tolist()) for row in episode[name]] for episode in store]
    assert found == [[(row.shape, row.tolist()) for row in rows] for rows in wanted]


def each_episode(save):
    return lambda src: [save(src, i, e, clouds) for i, (e, clouds) in enumerate(zip(EPISODES, CLOUDS, strict=True))]


def a_file_a_step(src, i, episode, clouds):
    np.savez(made(src / f"ep{i}/log.npz"), **episode)
    for step, cloud in enumerate(clouds):
        np.save(made(src / f"ep{i}/points/{step}.npy"), cloud)


def a_dict_a_step(src, i, episode, clouds):
    for step, cloud in enumerate(clouds):
        np.savez(made(src / f"ep{i}/{step}.npz"), points=cloud, **{name: rows[step] for name, rows in episode.items()})


def parquet_table(rows=slice(None)):
    ids = np.repeat(range(3), [len(clouds) for clouds in CLOUDS])
    columns = {name: values.tolist() for name, values in joined(EPISODES).items()}
    steps = np.concatenate([range(len(clouds)) for clouds in CLOUDS])
    table = pa.table({"episode": ids, "step": steps, **columns, "points": [cloud.tolist() for cloud in ALL]})
    return table.take(np.arange(len(ids))[rows])


SOURCES = {
    "pickles": each_episode(lambda src, i, e, clouds: save_pickle(src / f"{i}.pkl", {**e, "points": clouds})),
    "npz": each_episode(lambda src, i, e, clouds: np.savez(src / f"{i}.npz", **e, points=objects(clouds))),
    "json": each_episode(lambda src, i, e, clouds: save_json(src / f"{i}.json", {**e, "points": clouds})),
    "a file a step": each_episode(a_file_a_step),
    "a dict a step": each_episode(a_dict_a_step),
    "flat": lambda src: save_pickle(src / "a.pkl", {**joined(with_flag(EPISODES)), "points": ALL}),
    "lists": lambda src: save_pickle(src / "a.pkl", {"action": [e["action"] for e in EPISODES], "points": CLOUDS}),
    "parquet": lambda src: pq.write_table(parquet_table(), src / "a.parquet"),
    "shuffled": lambda src: pq.write_table(
        parquet_table(np.r_[0, 9, 23, RNG.permutation(np.r_[1:9, 10:23, 24:34])]), src / "a.parquet"
    ),
    "chunks": lambda src: [
        pq.write_table(parquet_table(slice(at, at + 11)), src / f"part-{at // 11}.parquet") for at in range(0, 34, 11)
    ],
}


@pytest.mark.parametrize("name", SOURCES)
def test_sources(src, name):
    SOURCES[name](src)
    store = convert(src)
    assert_clouds(store)
    assert "bit for bit" in compare_with_source(store.path, src)


def test_hdf5_rows_of_variable_length(src):
    wanted = [[cloud[:, 0].astype("f4") for cloud in clouds] for clouds in CLOUDS]
    with h5py.File(src / "demos.h5", "w") as file:
        for i, (episode, rows) in enumerate(zip(EPISODES, wanted, strict=True)):
            file[f"demo_{i}/action"] = episode["action"]
            file.create_dataset(f"demo_{i}/points", data=objects(rows), dtype=h5py.vlen_dtype("f4"))
    store = convert(src)
    assert_clouds(store, wanted)
    assert store.schema["points"].dtype == np.float32


@pytest.mark.parametrize("time_major", [False, True])
def test_beside_stacked_arrays(src, time_major):
    wanted, actions = [clouds[:9] for clouds in CLOUDS], RNG.random((3, 9, 2))
    points = [list(own) for own in zip(*wanted, strict=True)] if time_major else wanted
    save_pickle(src / "a.pkl", {"action": actions.swapaxes(0, 1) if time_major else actions, "points": points})
    assert_clouds(convert(src, boundaries="time_major" if time_major else "stacked"), wanted)


def test_your_own_reader_with_a_cast_a_final_row_and_workers(src):
    def episodes(path):
        i = int(path.stem)
        yield {"action": EPISODES[i]["action"][1:], "points": CLOUDS[i]}

    for i in range(3):
        (src / f"{i}.run").write_text("x")
    store = convert(src, read=episodes, dtypes={"points": "float32"}, workers=2)
    assert_clouds(store)
    assert (store.schema["points"].dtype, store.schema["points"].final) == (np.float32, True)


def test_episodes_whose_rows_happen_to_have_one_length(src, tmp_path):
    wanted = [CLOUDS[0], [np.ones((4, 3))] * 14, [np.zeros((0, 3))] * 11]
    for i, rows in enumerate(wanted):
        save_pickle(src / f"{i}.pkl", {**EPISODES[i], "points": rows})
    store = convert(src)
    assert_clouds(store, wanted)
    save_pickle(tmp_path / "more/0.pkl", {**EPISODES[1], "points": wanted[1]})
    assert_clouds(convert(tmp_path / "more", store.path, append=True), [*wanted, wanted[1]])


def test_each_episode_may_have_its_own_number_of_objects(src):
    wanted = [RNG.random((len(e["reward"]), count, 3)) for e, count in zip(EPISODES, (2, 5, 3), strict=True)]
    for i, rows in enumerate(wanted):
        np.savez(src / f"{i}.npz", **EPISODES[i], points=rows)
    assert_clouds(convert(src), wanted)


def test_a_change_in_a_later_axis_gives_json(src):
    edges = [np.arange(2 * n).reshape(2, n) for n in range(1, 10)]
    store = convert(save_pickle(src / "a.pkl", {**EPISODES[0], "edges": edges}))
    assert [json.loads(text) for text in store[0]["edges"]] == [own.tolist() for own in edges]


def test_one_short_action_or_one_small_frame_is_an_error(src):
    actions, frames = list(EPISODES[0]["action"]), [np.zeros((16, 16, 3), "u1")] * 8 + [np.zeros((12, 16, 3), "u1")]
    actions[4] = actions[4][:1]
    refusal(save_pickle(src / "a.pkl", {**EPISODES[0], "action": actions}), "from (2,) to (1,) at row 4")
    refusal(save_pickle(src / "a.pkl", {**EPISODES[0], "top": frames}), "'top'", "at row 8")


def test_verify_finds_a_changed_point(src):
    SOURCES["pickles"](src)
    store = convert(src)
    changed = [cloud + (step == 5) for step, cloud in enumerate(CLOUDS[1])]
    save_pickle(src / "1.pkl", {**EPISODES[1], "points": changed})
    with pytest.raises(rs.SourceError, match=r"'points' differs from episode 1 of the store at row 5"):
        compare_with_source(store.path, src)
