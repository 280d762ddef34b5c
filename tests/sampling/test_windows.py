"""Windows and fields against a plain reading of docs/windows.md, one row at a time."""

import pickle
import warnings

import numpy as np
import pytest
from core_data import keys_of, make_episodes, random_bits, same_bits, write
from hypothesis import given, settings
from hypothesis import strategies as st

import rolloutstore as rs

LENGTHS = [9, 1, 14, 3, 6, 17]
KINDS = {
    "plain": {},
    "final": {"final": True, "history": 2, "obs_shape": (300,)},
    "next": {"next_obs": True, "history": 1},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("windows"), {k: make_episodes(LENGTHS, **o) for k, o in KINDS.items()}
    return {kind: (write(folder / kind, episodes), episodes) for kind, episodes in sources.items()}


def quiet_windows(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rs.RolloutStoreWarning)
        return rs.Windows(*arguments, **options)


def rows_of(field, start, span):
    return [start + (field.offset or 0) + i * getattr(field, "every", 1) for i in range(field.rows or span)]


def exists(episode, field, row):
    return 0 <= row < (len(episode["columns"][field.column]) if isinstance(field, rs.Field) else episode["length"])


def observation(episode, row, stored_next):
    columns, history = episode["columns"], episode["history"]["obs"]
    if stored_next and row > 0:
        return columns["next_obs"][row - 1]
    return np.concatenate([history, columns["obs"]])[max(row + len(history), 0)]


def expected_row(episode, field, row):
    columns, length = episode["columns"], episode["length"]
    if not exists(episode, field, row):
        if field.fill != "edge":
            return np.full_like(expected_row(episode, field, 0), field.fill)
        row = min(range(length + 1), key=lambda r: (not exists(episode, field, r), abs(r - row)))
    stored_next = isinstance(field, rs.Next) and "next_obs" in columns
    unused = False
    if isinstance(field, rs.Next):
        row += min(field.n, length - row)
        if row == len(columns["obs"]) and not stored_next:
            row, unused = row - 1, field.fill != "edge"
    frames = [observation(episode, row - back, stored_next) for back in range(field.stack or 1)]
    value = np.stack(frames if field.newest_first else frames[::-1]) if field.stack else frames[0]
    return np.full_like(value, field.fill) if unused else value


def expected_nstep(episode, field, t):
    if not 0 <= t < episode["length"]:
        return 0, 0, 0
    m, columns = min(field.n, episode["length"] - t), episode["columns"]
    total = sum(field.gamma**k * columns["reward"][t + k] for k in range(m))
    return total, m, 0 if columns["terminated"][t : t + m].any() else field.gamma**m


def expected_starts(episode, fields, length, burn_in, lookahead, stride, pad, starts=None, start_at=None):
    steps, span = episode["length"], burn_in + length + lookahead
    if starts:
        found = sorted({"first": {0}, "last": {steps - span}, "ends": {0, steps - span}}[starts])
    elif start_at:
        found = [t for t in range(steps) if np.isfinite(episode["columns"][start_at][t]).all()][::stride]
    elif pad is True:
        found = [k - burn_in for k in range(0, steps, stride)]
    else:
        found = range(-pad[0] if pad else 0, 99, stride)
    if pad is False:
        found = [s for s in found if s >= 0 and s + span <= steps]
        found = [s for s in found if all(exists(episode, f, r) for f in fields for r in rows_of(f, s, span))]
    elif pad is not True:
        found = [s for s in found if s >= -pad[0] and s + span <= steps + pad[1]]
    columns = episode["columns"]
    if len(columns["obs"]) == steps and "next_obs" not in columns and not columns["terminated"][-1]:
        nexts = [f for f in fields if isinstance(f, rs.Next)]
        found = [s for s in found if all(r + f.n < steps for f in nexts for r in rows_of(f, s, span))]
    return [s for s in found if s + burn_in < steps and s + burn_in + length > 0]


def check_field(batch, i, name, field, places):
    """`places` has the episode and step of each row."""
    if isinstance(field, rs.NStep):
        want = np.array([expected_nstep(episode, field, t) for episode, t in places])
        got = np.stack([batch[name + part][i] for part in ("", "/steps", "/discount")], axis=1)
        np.testing.assert_allclose(got, want, atol=1e-12)
    else:
        assert same_bits(batch[name][i], np.stack([expected_row(episode, field, t) for episode, t in places]))


shared = {"rows": st.sampled_from([None, None, 1, 3])}
looks = {
    **shared,
    "stack": st.sampled_from([None, 1, 4]),
    "newest_first": st.booleans(),
    "fill": st.sampled_from([0, -7, "edge"]),
}
FIELDS = st.lists(
    st.builds(rs.Field, st.just("obs"), offset=st.integers(-2, 2), every=st.sampled_from([1, 1, 2]), **looks)
    | st.builds(rs.Next, st.just("obs"), st.integers(1, 3), offset=st.sampled_from([None, 1]), **looks)
    | st.builds(
        rs.NStep, st.just("reward"), st.integers(1, 20), st.just(0.9), offset=st.sampled_from([None, 1]), **shared
    ),
    min_size=1,
    max_size=2,
).filter(lambda fields: {type(f) for f in fields} != {rs.Next, rs.NStep} or fields[0].n == fields[1].n)
GEOMETRY = {
    "length": st.integers(1, 6),
    "burn_in": st.integers(0, 3),
    "lookahead": st.integers(0, 2),
    "stride": st.integers(1, 4),
    "pad": st.booleans() | st.tuples(st.integers(0, 3), st.integers(0, 5)),
}
WHERE = st.sampled_from([{}, {}, {}, {"start_at": "state"}, *({"starts": s} for s in ("first", "last", "ends"))])


@settings(max_examples=700)
@given(kind=st.sampled_from(list(KINDS)), fields=FIELDS, geometry=st.fixed_dictionaries(GEOMETRY), where=WHERE)
def test_windows_equal_brute_force(stores, kind, fields, geometry, where):
    store, episodes = stores[kind]
    named = {f"f{i}": field for i, field in enumerate(fields)}
    want = [(e, s) for e, episode in enumerate(episodes) for s in expected_starts(episode, fields, **geometry, **where)]
    if not want:
        with pytest.raises(rs.ArgumentError, match="no windows"):
            rs.Windows(store, fields={**named, "terminated": "terminated"}, **geometry, **where)
        return
    windows = quiet_windows(store, fields={**named, "terminated": "terminated"}, **geometry, **where)
    batch, span = windows[:], geometry["burn_in"] + geometry["length"] + geometry["lookahead"]
    assert keys_of(batch) == want
    for i, (e, start) in enumerate(want):
        mask = [0 <= start + k < LENGTHS[e] for k in range(span)]
        assert batch["_mask"][i].tolist() == mask
        assert batch["_first"][i].tolist() == [start + k == 0 for k in range(span)]
        assert batch["_learn"][i].tolist() == [
            mask[k] and 0 <= k - geometry["burn_in"] < geometry["length"] for k in range(span)
        ]
        for name, field in named.items():
            rows = rows_of(field, start, span)
            check_field(batch, i, name, field, [(episodes[e], row) for row in rows])
            if geometry["pad"] is not False and rows != list(range(start, start + span)):
                assert batch[f"_mask/{name}"][i].tolist() == [exists(episodes[e], field, row) for row in rows]


@settings(max_examples=100)
@given(kind=st.sampled_from(["final", "next"]), fields=FIELDS, length=st.integers(1, 12), stride=st.integers(1, 9))
def test_joined_windows_equal_brute_force(stores, kind, fields, length, stride):
    store, episodes = stores[kind]
    order, named = [4, 1, 2, 5], {f"f{i}": field for i, field in enumerate(fields)}
    stream = [(e, t) for e in order for t in range(LENGTHS[e])]
    batch = rs.Windows(store[order], length, stride=stride, join=True, fields={**named, "task": "task"})[:]
    fitting = range(0, len(stream) - length + 1, stride)
    want = [s for s in fitting if all(0 <= row < len(stream) for f in fields for row in rows_of(f, s, length))]
    assert batch["_start"].tolist() == want
    for i, start in enumerate(want):
        steps = stream[start : start + length]
        assert batch["_episode"][i].tolist() == [e for e, _ in steps]
        assert batch["task"][i].tolist() == [f"task {e % 3}" for e, _ in steps]
        assert batch["_first"][i].tolist() == [t == 0 for _, t in steps]
        for name, field in named.items():
            check_field(
                batch, i, name, field, [(episodes[stream[r][0]], stream[r][1]) for r in rows_of(field, start, length)]
            )


def test_whole_episodes_are_padded_to_the_batchs_longest(stores):
    store, episodes = stores["plain"]
    windows = rs.Windows(store, None, fields={"action": "action", "goal": "goal", "first": rs.Field("obs", rows=1)})
    batch = windows[[3, 0, 1]]
    assert len(windows) == 6 and batch["_mask"].sum(axis=1).tolist() == [3, 9, 1] and windows[3]["action"].shape == (3,)
    assert batch["action"][0].tolist() == [*episodes[3]["columns"]["action"], 0, 0, 0, 0, 0, 0]
    assert batch["goal"].tolist() == [[3, -3], [0, 0], [1, -1]] and batch["first"][:, 0, 0].tolist() == [
        4000,
        1000,
        2000,
    ]


@pytest.mark.parametrize("stored", ["u1", "u2", "f2", "f8"])
@pytest.mark.parametrize("dtype", [None, "float16", "float32", "float64"])
def test_cast_scale_normalize_transpose_and_fill_apply_in_order(tmp_path, kernel, stored, dtype):
    frames = random_bits(np.random.default_rng(0), "u1", (6, 18, 20, 3)).astype(stored)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"obs": frames})
    store, exact = rs.open(tmp_path / "s"), frames.astype(float)
    fields = {
        "moved": rs.Field("obs", dtype=dtype, channels_first=True),
        "scaled": rs.Field("obs", dtype=dtype, scale=0.5),
        "all": rs.Field("obs", dtype=dtype, normalize=store.stats("obs"), channels_first=True, fill=9),
    }
    item = rs.Windows(store, 8, stride=8, pad=True, fields=fields)[0]
    assert same_bits(item["moved"][:6], frames.transpose(0, 3, 1, 2).astype(dtype or stored))
    assert same_bits(item["scaled"][:6], (exact / 2).astype(dtype or "float32"))
    want = ((exact - exact.mean(0)) / np.maximum(exact.std(0), 1e-3)).transpose(0, 3, 1, 2)
    assert item["all"].dtype == (dtype or "float32") and (item["all"][6:] == 9).all()
    np.testing.assert_allclose(item["all"][:6], want, rtol=1e-3 if dtype == "float16" else 1e-5, atol=1e-5)


def test_grey_frames_get_a_channel_axis_unless_stacked(tmp_path):
    store = write(tmp_path / "s", make_episodes([5], obs_shape=(6, 7)))
    item = rs.Windows(store, 2, fields={str(k): rs.Field("obs", stack=k, channels_first=True) for k in (None, 4)})[0]
    assert (item["None"].shape, item["4"].shape) == ((2, 1, 6, 7), (2, 4, 6, 7))


@pytest.mark.parametrize("log_std", [False, True])
def test_latents_have_the_stored_mean_and_spread_and_fresh_noise(tmp_path, log_std):
    mu, logvar = np.float16([[-3, 100]] * 5000), np.float16([[-4, 2]] * 5000)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"mu": mu, "logvar": logvar})
    latent = rs.Latent("mu", "logvar", log_std=log_std)
    windows = rs.Windows(rs.open(tmp_path / "s"), 5010, stride=5010, pad=True, fields={"z": latent})
    z = windows[0]["z"]
    noise = (z[:5000] - mu) / np.exp(logvar.astype(float) / (1 if log_std else 2))
    assert z.dtype == np.float32 and not z[5000:].any() and (z != windows[0]["z"])[:5000].mean() > 0.99
    assert (abs(noise.mean(0)) < 0.1).all() and (abs(noise.std(0) - 1) < 0.07).all()


def test_default_fields_are_the_numeric_columns_and_text_is_served_on_request(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": [1, 2, 3], "say": ["a", "b", "c"]})
    store = rs.open(tmp_path / "s")
    assert set(rs.Windows(store, 2)[0]) == {"x", "_episode", "_start", "_mask", "_learn", "_first"}
    assert rs.Windows(store, 2, pad=True, fields=["say"])[[0, -1]]["say"].tolist() == [["a", "b"], ["c", ""]]


def test_what_is_left_out_is_counted_in_one_warning(stores):
    with pytest.warns(rs.RolloutStoreWarning, match="2 of 6 episodes give no window.*3 windows are left out") as caught:
        windows = rs.Windows(stores["plain"][0], 4, fields={"next": rs.Next("obs"), "end": "terminated"})
    assert len(caught) == 1 and keys_of(pickle.loads(pickle.dumps(windows))[:]) == keys_of(windows[:])


def test_transitions_refuse_to_guess(tmp_path):
    with rs.Writer(tmp_path / "s", alignment="action_first") as writer:
        writer.add({"obs": [0, 1, 2], "reward": [0.0, 1.0, 2.0], "done": [False, False, True]})
    store = rs.open(tmp_path / "s")
    for field, words in [
        (rs.Next(), "offset"),
        (rs.NStep("reward", 2, 0.5), "offset"),
        (rs.NStep("reward", 2, 0.5, offset=1), "'done'"),
    ]:
        with pytest.raises(rs.ArgumentError, match=words):
            rs.Windows(store, 1, fields={"x": field})
    fields = {
        "next": rs.Next(offset=0, terminated="done"),
        "r": rs.NStep("reward", 1, 0.5, offset=1, terminated="done"),
    }
    batch = rs.Windows(store, 1, fields=fields)[:]
    assert [batch[name][:, 0].tolist() for name in ("next", "r", "r/discount")] == [[1, 2], [1, 2], [0.5, 0]]


def test_refresh_reads_marks_only_of_new_episodes(tmp_path):
    episodes = make_episodes([20, 20, 20, 20, 20])
    windows = rs.Windows(write(tmp_path / "s", episodes[:3]), 2, start_at="state")
    latest = write(tmp_path / "s", episodes[3:], capacity=80)
    assert keys_of(windows.refresh()[:]) == keys_of(rs.Windows(latest, 2, start_at="state")[:])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: rs.Windows(s, 18), "longest episode has 17 steps.*pad=True"),
        (lambda s: rs.Windows(s[:0], 1), "no episodes"),
        (lambda s: rs.Windows(s.path, 1), "rs.open"),
        (lambda s: rs.Windows(s, 0), "length"),
        (lambda s: rs.Windows(s, 2**63), "at most"),
        (lambda s: rs.Windows(s, 1, stride=1.5), "stride"),
        (lambda s: rs.Windows(s, 1, pad=(1, -1)), "pad"),
        (lambda s: rs.Windows(s, 1, starts="middle"), "starts"),
        (lambda s: rs.Windows(s, 1, start_at="stat"), "Did you mean 'state'"),
        (lambda s: rs.Windows(s, 1, fields={"r": "rewards"}), "Did you mean 'reward'"),
        (lambda s: rs.Windows(s, 1, fields={"_mask": "reward"}), "another name"),
        (lambda s: rs.Windows(s, 1, fields=[rs.Field("action", fill=np.nan)]), "fill"),
        (lambda s: rs.Windows(s, 1, fields=[rs.Field("action", channels_first=True)]), "images"),
        (lambda s: rs.Windows(s, 1, fields=[rs.Field("goal", stack=2)]), "per-episode"),
        (lambda s: rs.Windows(s, 1, fields=[rs.Field("obs", normalize=s.stats("state"))]), "shape"),
        (lambda s: rs.Windows(s, 1, fields=[rs.Field("obs", dtype="uint8")])[0], "does not fit uint8"),
        (lambda s: rs.Field("obs", dtype="uint8", scale=0.5), "float dtype"),
        (lambda s: rs.Windows(s, 1)[50], "there are 50"),
    ],
)
def test_impossible_arguments_say_why(stores, make, words):
    with pytest.raises(rs.RolloutStoreError, match=words):
        make(stores["plain"][0])


def test_numpy_scalars_as_options_do_not_wrap_around(tmp_path):
    episodes = make_episodes([300], final=True)
    store, source = write(tmp_path / "s", episodes), episodes[0]["columns"]
    fields = {
        "late": rs.Field("action", offset=np.uint8(60)),
        "sparse": rs.Field("action", rows=np.int8(100), every=np.int8(2)),
        "sum": rs.NStep("reward", np.uint8(255), 1, terminated=False),
    }
    window = rs.Windows(store, 200, fields=fields)[0]
    assert same_bits(window["late"], source["action"][60:260])
    assert same_bits(window["sparse"], source["action"][:200:2])
    assert window["sum"][0] == pytest.approx(source["reward"][:255].sum())
    ending = rs.Field("terminated", fill=np.True_)
    assert rs.Windows(store, 2, pad=np.True_, fields=ending)[-1]["terminated"].tolist() == [False, True]
    assert len(rs.Windows(store, 2, pad=np.array([1, 2]))) == 301


def test_padding_is_not_normalised_into_an_overflow(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": np.array([[100, 1], [100, 3]], np.float32)})
    store = rs.open(tmp_path / "s")
    field = rs.Field("x", dtype="float16", normalize=store.stats("x"), fill=7)
    assert rs.Windows(store, 2, pad=True, fields=[field])[:]["x"].tolist() == [[[0, -1], [0, 1]], [[0, 1], [7, 7]]]


def test_tasks_refuses_a_view_that_repeats_an_episode(stores):
    with pytest.raises(rs.ArgumentError, match="twice"):
        rs.Loader(rs.Windows(stores["plain"][0][[0, 0, 3]]), 1, sampler=rs.Tasks("task", 2, 0))
