import io
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from core_data import keys_of, make_episodes, same_bits, write

import rolloutstore as rs
from rolloutstore.loading import prefetch

LENGTHS = {"a": [9, 5, 12], "b": [6, 7], "c": [20, 8, 11, 5]}
SAMPLERS = [rs.Shuffle, rs.Sequential, rs.Uniform, lambda: rs.Prioritized(0.7, 0.5, column="reward")]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("mix"), {}
    for number, (name, codec) in enumerate(zip(LENGTHS, ("lz4", "zstd", "raw"), strict=True)):
        episodes = make_episodes(
            LENGTHS[name], final=name != "b", next_obs=name == "b", obs_shape=(20, 20), seed=number
        )
        for episode in episodes:
            columns = episode["columns"]
            columns["obs"] += 100 * number
            columns["arm"] = np.random.default_rng(number).random((episode["length"], 2 + number), np.float32)
        made[name] = write(folder / name, episodes, codec=codec)
    return made


def mix_of(stores, length=3, weights=None, fields=("obs", "reward"), **options):
    return rs.Mix({n: rs.Windows(s, length, fields=fields, **options) for n, s in stores.items()}, weights=weights)


def rows(loader, batches):
    """Each row's source, episode and start."""
    return [
        (source, *key)
        for batch in islice(loader, batches)
        for source, key in zip(batch["_source"].tolist(), keys_of(batch), strict=True)
    ]


@pytest.mark.parametrize("shape", [{}, {"pad": (2, 2)}, {"length": None}], ids=str)
def test_each_row_is_the_window_of_its_own_source(stores, kernel, shape):
    def fields(name):
        arm = rs.Field("arm", normalize=stores[name].stats("arm"), pad_to=5, fill=-1)
        shared = {"obs": "obs", "arm": arm, "next": rs.Next(n=2, stack=4, fill=7), "sum": rs.NStep("reward", 2, 0.5)}
        own = {"a": {"wrist": rs.Field("obs", offset=1, rows=2, fill=-3), "task": "task"}, "c": {"id": "id"}}
        return shared | own.get(name, {})

    sources = {name: rs.Windows(store, **{"length": 3, **shape}, fields=fields(name)) for name, store in stores.items()}
    places = [{key: i for i, key in enumerate(keys_of(windows[:]))} for windows in sources.values()]
    for batch in islice(rs.Loader(rs.Mix(sources), 9, output="numpy"), 8):
        for row, (source, key) in enumerate(zip(batch["_source"], keys_of(batch), strict=True)):
            item = [*sources.values()][source][[places[source][key]]]
            for name, want in item.items():
                got = batch[name][row : row + 1]
                got = got[:, : want.shape[1]] if want.ndim > 1 else got
                assert got.tolist() == want.tolist() and got.dtype == want.dtype, name
            present = [batch[f"_present/{name}"][row] for name in ("wrist", "task", "id")]
            assert present == [source == 0, source == 0, source == 2] and "_present/obs" not in batch
            assert source == 0 or ((batch["wrist"][row] == -3).all() and batch["task"][row] == "")
            assert batch["_width/arm"][row] == 2 + source and (batch["arm"][row, :, 2 + source :] == -1).all()


@pytest.mark.parametrize("codecs", [("keyframe", "zstd", "raw"), ("jpeg", "video", "lz4")], ids=str)
def test_no_codec_writes_into_another_sources_rows(tmp_path, codecs):
    if "video" in codecs:
        pytest.importorskip("av")
        pytest.importorskip("simplejpeg")
    sources, fields = (
        {},
        {"obs": rs.Field("obs", scale=1, channels_first=True), "stack": rs.Field("obs", stack=2, fill=9)},
    )
    for number, codec in enumerate(codecs):
        with rs.Writer(tmp_path / codec, codec=codec) as writer:
            writer.add({"obs": np.arange(10, 80, 10, "u1").repeat(32 * 32 * 3).reshape(-1, 32, 32, 3) + 80 * number})
        sources[codec] = rs.Windows(rs.open(tmp_path / codec), 3, pad=bool(number), fields=fields)
    batch = next(iter(rs.Loader(rs.Mix(sources), 40, output="numpy")))
    for row, (source, start) in enumerate(zip(batch["_source"], batch["_start"], strict=True)):
        assert all(same_bits(batch[name][row], sources[codecs[source]][start][name]) for name in fields)


def test_a_source_without_padding_gets_the_masks_and_widths_of_one_with(stores):
    sources = {
        "a": rs.Windows(stores["a"], 2, pad=True, fields={"arm": rs.Field("arm", rows=3, pad_to=4)}),
        "c": rs.Windows(stores["c"], 2, fields={"arm": rs.Field("arm", rows=3)}),
    }
    batch = next(iter(rs.Loader(rs.Mix(sources), 200)))
    second = batch["_source"] == 1
    assert batch["_mask/arm"][second].all() and not batch["_mask/arm"].all()
    assert (batch["_width/arm"] == 2 + 2 * second).all()


@pytest.mark.parametrize("weights", [None, {"c": 1, "a": 3, "b": 0}])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_row_draws_its_source_by_the_weights(stores, sampler, weights):
    mix = mix_of(stores, weights=weights, fields=["reward"])
    want = np.array([3, 0, 1] if weights else [20, 9, 36]) / (4 if weights else 65)
    sources = np.array(rows(rs.Loader(mix, 50, sampler=sampler()), 100))[:, 0].reshape(100, 50)
    for part in (sources[:, :25], sources[:, 25:]):
        assert (abs(np.bincount(part.flat, minlength=3) / 2500 - want) <= 4 * np.sqrt(want * (1 - want) / 2500)).all()
    np.testing.assert_allclose(list(mix.weights.values()), want)


@pytest.mark.parametrize("world_size", [1, 2])
def test_ranks_share_each_pass_of_a_source_and_it_starts_again_in_a_new_order(stores, world_size):
    mix = mix_of(stores)
    ranks = [rows(rs.Loader(mix, 7, rank=rank, world_size=world_size), 40) for rank in range(world_size)]
    for number, windows in enumerate(mix.sources.values()):
        turns = [row[1:] for together in zip(*ranks, strict=True) for row in together if row[0] == number]
        first, second = turns[: len(windows)], turns[len(windows) : 2 * len(windows)]
        assert sorted(first) == sorted(second) == keys_of(windows[:]) and first != second


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_threads_and_resuming_do_not_change_the_batches(stores, monkeypatch, sampler):
    monkeypatch.setattr(prefetch, "_PART_BYTES", 10_000)
    monkeypatch.setattr(prefetch, "_THREAD_BYTES", 0)
    mix = mix_of(stores, fields={"obs": "obs", "reward": "reward", "goal": rs.Goal("obs")})

    def make(**options):
        return rs.Loader(pickle.loads(pickle.dumps(mix)), 5, sampler=sampler(), restart=True, **options)

    def train(loader, count):
        for batch in islice(loader, count):
            getattr(loader.sampler, "update", lambda *_: None)(batch, batch["reward"])
            yield {name: tensor.numpy().tobytes() for name, tensor in batch.items()}

    want, loader, file = list(train(make(threads=0, prefetch=0), 30)), make(threads=5, prefetch=1), io.BytesIO()
    before = list(train(loader, 11))
    torch.save(loader.state_dict(), file)
    loader = make()
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for epoch in (1, 2):
        loader.set_epoch(epoch)
    assert before + list(train(loader, 19)) == want
    if not hasattr(loader.sampler, "update"):
        loader.seek(4)
        assert list(train(loader, 9)) == want[4:13]


def test_priorities_are_kept_updated_and_weighted_for_each_source(stores):
    sampler = rs.Prioritized(1, 1, delay=0)
    mix = mix_of(stores, weights=dict.fromkeys(stores, 1), fields=["reward"])
    loader = rs.Loader(mix, 300, sampler=sampler)
    want = {name: 10.0**number * np.arange(len(w)) for number, (name, w) in enumerate(mix.sources.items())}
    for number, (name, windows) in enumerate(mix.sources.items()):
        sampler.update({**windows[:], "_source": np.full(len(windows), number)}, want[name])
    assert all(same_bits(sampler.priorities[name], want[name]) for name in want)
    batch = next(iter(loader))
    for number, (name, windows) in enumerate(mix.sources.items()):
        own = (batch["_source"] == number).numpy()
        drawn = want[name][[keys_of(windows[:]).index(tuple(key)) for key in np.array(keys_of(batch))[own]]]
        assert 70 < len(drawn) < 130 and drawn.min() > 0
        np.testing.assert_allclose(batch["_weight"][own], drawn.min() / drawn, rtol=1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_refresh_follows_each_store_and_the_state_goes_with_it(tmp_path, sampler):
    episodes = make_episodes([6] * 5)
    mix = mix_of({name: write(tmp_path / name, episodes[:2]) for name in "ab"}, fields=["reward"])
    loader = rs.Loader(mix, 3, sampler=sampler())
    before, old_state = rows(loader, 2), loader.state_dict()
    write(tmp_path / "a", episodes[2:], capacity=24)
    loader.refresh()
    before += rows(loader, 3)
    resumed = rs.Loader(mix.refresh(), 3, sampler=sampler())
    resumed.load_state_dict(loader.state_dict())
    after = rows(loader, 100)
    assert rows(resumed, 100) == after and loader.windows.weights == pytest.approx({"a": 2 / 3, "b": 1 / 3})
    assert {row[:2] for row in after} == {(0, 1), (0, 2), (0, 3), (0, 4), (1, 0), (1, 1)}
    if sampler is rs.Shuffle:  # the source that did not change goes on with its pass
        assert len(set([row for row in before + after if row[0] == 1][:8])) == 8
    with pytest.raises(rs.ArgumentError, match="strict=False"):
        resumed.load_state_dict(old_state)
    resumed.load_state_dict(old_state, strict=False)
    assert len(rows(resumed, 2)) == 6


def pair(stores, first, second, **options):
    return rs.Mix(
        {
            "a": rs.Windows(stores["a"], 2, fields=first),
            "c": rs.Windows(stores["c"], **{"length": 2, **options}, fields=second),
        }
    )


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: rs.Mix(s), "names to Windows"),
        (lambda s: rs.Mix({}), "names to Windows"),
        (lambda s: mix_of(s, fields=["arm"]), r"'arm' is float32\[3, 2\] in 'a' and float32\[3, 3\] in 'b'.*pad_to"),
        (lambda s: pair(s, {"x": "reward"}, {"x": "action"}), "float64.*int64"),
        (lambda s: pair(s, ["reward"], ["reward"], length=1, burn_in=1), "length is 2"),
        (lambda s: mix_of(s, fields={"_source": "reward"}), "another name"),
        (lambda s: mix_of(s, weights={"a": 1}), "a number for each"),
        (lambda s: mix_of(s, weights={"a": 1, "b": -1, "c": np.nan}), "weight of 'b'"),
        (lambda s: mix_of(s, weights=dict.fromkeys(s, 0)), "Every weight is 0"),
        (lambda s: rs.Loader(mix_of(s), 2, sampler=rs.Lanes()), "A Mix takes"),
        (lambda s: rs.Loader(mix_of(s), 2, sampler=rs.Tasks("task", 1, 1)), "A Mix takes"),
        (lambda s: rs.Loader(mix_of(s), 2, sampler=[0, 1]), r"mix.once\(\)"),
        (lambda s: len(rs.Loader(mix_of(s), 2)), "Mix is endless"),
        (lambda s: mix_of(s, fields=[rs.Field("arm", pad_to=3)]), "is 4 wide"),
        (lambda s: mix_of(s, fields=[rs.Field("reward", stack=2, pad_to=3)]), "no axis"),
        (
            lambda s: rs.Loader(mix_of(s, weights=dict.fromkeys(s, 1)), 2).load_state_dict(
                rs.Loader(mix_of(s), 2).state_dict()
            ),
            "weights=None",
        ),
    ],
)
def test_mismatches_raise_at_once(stores, make, words):
    with pytest.raises(rs.ArgumentError, match=words):
        make(stores)


def test_a_goal_comes_from_its_rows_own_source(stores):
    batch = next(iter(rs.Loader(mix_of(stores, 1, fields={"obs": "obs", "g": rs.Goal("obs")}), 500, output="numpy")))
    now, goal, near = batch["obs"][:, 0, 0, 0], batch["g"][:, 0, 0], batch["g/offset"] >= 0
    assert (goal - now == batch["g/offset"])[near].all() and (goal % 1000 // 100 == batch["_source"]).all()
    assert 100 < (~near).sum() < 200
