"""One suite for every registered codec, read from local files and from files that arrive on demand."""

import gc
import os

import numpy as np
import pytest
from core_data import same_bits

import rolloutstore as rs
from rolloutstore.format.codec_choice import codec_names
from rolloutstore.format.codecs import registry
from rolloutstore.format.files import FileBytes, LocalFiles
from rolloutstore.format.manifest import read_manifest
from rolloutstore.kernel import backend, twin
from rolloutstore.store.snapshot import latest_snapshot

LENGTHS, HISTORY = (9, 1, 23, 6), 2


def frames_of(number, side):
    """A bright bar whose place tells the episode and the row, so that lossy frames can be told apart too."""
    rows = HISTORY + LENGTHS[number] + 1
    frames = np.full((rows, side, side, 3), 30 + 20 * number, np.uint8)
    for row in range(rows):
        frames[row, :, row * side // 32 : row * side // 32 + side // 4] = 230
    return frames


class OnDemand(LocalFiles):
    """A byte is wrong until it has been ensured."""

    is_lazy = True

    class Bytes(FileBytes):
        def ensure(self, starts, stops):
            assert (0 <= starts).all() and (stops <= len(self.data)).all()  # noqa: SIM300
            for start, stop in zip(starts, stops, strict=True):
                self.data[start:stop] = self.true[start:stop]

    def open(self, name, entry, provenance=None):
        true = super().open(name, entry).data
        file = self.Bytes(~true, entry)
        file.true = true
        return file


class Case:
    def __init__(self, path, codec):
        self.path, self.codec, self.side = path, codec, 16 if codec == "arrow" else 96
        self.options = {} if codec == "arrow" else {"codec": {"obs": codec}}
        with rs.Writer(path, **self.options) as writer:
            for number in range(len(LENGTHS)):
                self.add(writer, number)
                if number == 1:
                    writer.commit()
        self.truth = [self.whole(episode) for episode in rs.open(path)]
        for number, rows in enumerate(self.truth):
            error = np.abs(rows.astype(int) - frames_of(number, self.side)).mean(axis=(1, 2, 3)).max()
            assert error < 4 if registry()[codec].is_lossy else error == 0

    def add(self, writer, number, **more):
        frames = frames_of(number, self.side)
        writer.add(
            {"obs": frames[HISTORY:], "t": np.arange(LENGTHS[number]), **more}, history={"obs": frames[:HISTORY]}
        )

    def whole(self, episode):
        return np.concatenate([episode.history("obs"), episode["obs"][:]])

    def check(self, store, numbers):
        assert all(same_bits(self.whole(e), self.truth[n]) for e, n in zip(store, numbers, strict=True))
        assert {entry.columns["obs"].codec for entry in read_manifest(store.path).segments} == {self.codec}
        store.verify()


@pytest.fixture(params=sorted(registry().keys() - {"parts"}))  # which updating a lossy column makes
def case(request, tmp_path):
    return Case(tmp_path / "s", request.param)


@pytest.mark.filterwarnings("ignore:1 of 4 episodes give no window")
@pytest.mark.parametrize("files", [LocalFiles, OnDemand])
def test_any_rows_in_any_order_and_format(case, files, kernel):
    rng = np.random.default_rng(0)
    for _ in range(3):
        store = rs.Store(latest_snapshot(files(case.path)))
        ids = rng.integers(0, len(LENGTHS), 5)
        steps = rng.integers(-HISTORY, np.array(LENGTHS)[ids] + 1)
        want = np.stack([case.truth[id][HISTORY + step] for id, step in zip(ids, steps, strict=True)])
        assert same_bits(store.rows("obs", episodes=ids, steps=steps), want)
    fields = {"obs": rs.Field("obs", scale=0.5, channels_first=True), "stack": rs.Field("obs", stack=3)}
    for pad in (False, True):
        store = rs.Store(latest_snapshot(files(case.path)))
        batch = next(iter(rs.Loader(rs.Windows(store, 4, stride=2, pad=pad, fields=fields), 12, output="numpy")))
        for row, (id, start) in enumerate(zip(batch["_episode"], batch["_start"], strict=True)):
            for t in range(4):
                at, rows = HISTORY + start + t, case.truth[id]
                want = rows[at - 2 : at + 1] if at < len(rows) else np.zeros_like(rows[:3])
                assert same_bits(batch["stack"][row, t], want)
                assert same_bits(batch["obs"][row, t], want[-1].transpose(2, 0, 1) * np.float32(0.5))


def test_copies_keep_the_codec_and_every_pixel(case, tmp_path):
    store = rs.open(case.path)
    case.check(store[[3, 0, 2, 2]].save(tmp_path / "saved"), [3, 0, 2, 2])
    case.check(rs.merge([store[2:], store], tmp_path / "merged"), [2, 3, 0, 1, 2, 3])
    stale = rs.open(case.path)[[0, 1, 3]]
    store.delete(2)
    rs.compact(case.path, grace=0)
    assert len(read_manifest(case.path).segments) == 1
    case.check(stale, [0, 1, 3])
    case.check(rs.open(case.path), [0, 1, 3])


def test_a_refused_episode_leaves_no_row_behind(case, tmp_path):
    with rs.Writer(tmp_path / "other", **case.options) as writer:
        for number in (0, 2, 3):
            if number == 2:
                with pytest.raises(rs.SchemaError):  # noticed only after the frames are written
                    case.add(writer, number, note=np.array([None] * LENGTHS[number]))
            else:
                case.add(writer, number, note=["a"] * LENGTHS[number])
    case.check(rs.open(tmp_path / "other"), [0, 3])


def test_an_update_changes_no_other_episode(case):
    new = 255 - frames_of(2, case.side)[HISTORY:]
    store = rs.open(case.path).update(2, obs=new)
    assert same_bits(store[2]["obs"], new) and same_bits(store[2].history("obs"), case.truth[2][:HISTORY])
    assert all(same_bits(case.whole(store[number]), case.truth[number]) for number in (0, 1, 3))


def rewrite(file, data):
    if os.name == "nt":
        gc.collect()  # it changes no file that is still mapped
    file.write_bytes(data)


def test_a_flipped_bit_gives_the_right_rows_or_an_error(case):
    entry = read_manifest(case.path).segments[1]
    rng, refused = np.random.default_rng(0), 0
    for file in (case.path / "segments" / entry.name / name for name in entry.files_of("obs")):
        sound = file.read_bytes()
        for at in (0, len(sound) - 1, *rng.integers(0, len(sound), 6)):
            rewrite(file, sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
            try:
                assert all(same_bits(case.whole(e), case.truth[e.id]) for e in rs.open(case.path))
            except rs.CorruptStoreError:
                refused += 1
            with pytest.raises(rs.CorruptStoreError, match=file.name):
                rs.open(case.path).verify()
        rewrite(file, sound)
    assert refused


def test_one_segment_outside_the_kernel_leaves_the_others_in_it(tmp_path, monkeypatch):
    codecs = ["zstd", "lz4", "raw", "zstd"]
    for number, codec in enumerate(codecs):
        with rs.Writer(tmp_path / "s", codec=codec) as writer:
            writer.add({"obs": frames_of(number, 32)})
    seen, gather = [], twin.gather
    monkeypatch.setattr(twin, "gather", lambda sources, *rest: seen.append(set(sources)) or gather(sources, *rest))
    rows = rs.open(tmp_path / "s").rows("obs", episodes=[3, 2, 1, 0], steps=1)
    assert same_bits(rows, np.stack([frames_of(number, 32)[1] for number in (3, 2, 1, 0)]))
    assert seen == [{0, 3} if backend.is_native else {0, 1, 2, 3}]
    rs.compact(tmp_path / "s")
    for path in (tmp_path / "s", rs.open(tmp_path / "s").save(tmp_path / "copy").path):
        assert [entry.columns["obs"].codec for entry in read_manifest(path).segments] == codecs


def test_a_codec_is_chosen_for_each_column_or_group(tmp_path):
    def codecs(path):
        return {name: location.codec for name, location in read_manifest(path).segments[0].columns.items()}

    wide, narrow = np.zeros((3, 2000), np.uint8), np.zeros((3, 2))
    columns = {"obs": {"a": wide, "b": wide, "state": narrow}, "depth": wide, "reward": narrow, "note": ["a"] * 3}
    with rs.Writer(tmp_path / "s", codec={"obs": "zstd", "obs/b": "raw", "reward": "zstd"}) as writer:
        writer.add(columns)
    want = {"obs/a": "zstd", "obs/b": "raw", "obs/state": "arrow", "depth": "lz4", "reward": "zstd", "note": "arrow"}
    assert codecs(tmp_path / "s") == want
    assert codecs(rs.open(tmp_path / "s").save(tmp_path / "b", codec={"depth": "raw"}).path) == want | {"depth": "raw"}
    for codec, words in [
        ({"dept": "raw"}, "Did you mean 'depth'"),
        ({"note": "lz4"}, "is text"),
        ("lz4:9", "no option"),
    ]:
        with pytest.raises(rs.ArgumentError, match=words), rs.Writer(tmp_path / "c", codec=codec) as writer:
            writer.add(columns)
    assert "arrow" not in codec_names()
