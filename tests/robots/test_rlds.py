"""RLDS shards, written here by the format's description."""

import json
import zlib

import numpy as np
import pytest
from robots.robot_data import actions, assert_paired, group, image, image_bytes, images, rlds, runs, sequence, tensor

import rolloutstore as rs

SCHEMA = group(
    steps=sequence(
        group(observation=group(image=image("uint8", 64, 64, 3)), action=tensor("float32", 2), is_first=tensor("bool"))
    ),
    episode_metadata=group(path={"text": {}}),
)
EXPECTED = runs([4, 3, 5, 2])


def example(numbers):
    return {
        "steps/observation/image": images(numbers),
        "steps/action": actions(numbers),
        "steps/is_first": np.zeros(len(numbers), bool),  # some datasets never set their flags
        "episode_metadata/path": [f"é{numbers[0]}".encode()],
    }


@pytest.fixture
def shard(src):
    first, second, third, fourth = map(example, EXPECTED)
    rlds(src / "toy/1.0.0", SCHEMA, {"train": [[first, second], [], [third]], "val": [[fourth]]})
    return src / "toy/1.0.0/toy-train.tfrecord-00000-of-00003"


def test_a_record_is_an_episode_and_keeps_its_jpeg(shard, convert):
    store = convert()
    assert_paired(store, EXPECTED, "obs/image")
    assert store.episodes["split"].to_pylist() == ["train", "train", "train", "val"]
    assert store[1].meta["episode_metadata/path"] == "é4"
    stored = b"".join(path.read_bytes() for path in store.path.rglob("*") if path.is_file())
    assert all(data in stored for data in images(range(14)))


def test_every_kind_of_leaf(src, convert):
    rng = np.random.default_rng(0)
    wanted = {
        "big": np.array([[-(2**63), -1], [2**63 - 1, 300], [0, 127]]),
        "byte": rng.integers(0, 256, (3, 2, 2), np.uint8),
        "exact": rng.random((3, 2)),
        "packed": rng.integers(-99, 99, (3, 2, 4), np.int16),
        "free": rng.random((3, 2, 5), np.float32),
        "inner": rng.integers(0, 9, (3, 2), np.int32),
        "depth16": rng.integers(0, 2**16, (3, 8, 12, 1), np.uint16),
        "depth32": rng.random((3, 8, 12, 1), np.float32),
    }
    leaves = group(
        big=tensor("int64", 2),
        byte=tensor("uint8", 2, 2),
        exact=tensor("float64", 2, encoding="bytes"),
        packed=tensor("int16", 2, 4, encoding="zlib"),
        free=tensor("float32", -1, -1, encoding="bytes"),
        inner=sequence(tensor("int32")),
        ragged=sequence(tensor("int32")),
        depth16=image("uint16", 8, 12, 1),
        depth32=image("float32", 8, 12, 1),
        text=tensor("string"),
    )
    stored = {
        "big": wanted["big"],
        "byte": wanted["byte"],
        "exact": [row.tobytes() for row in wanted["exact"]],
        "packed": [zlib.compress(row.tobytes()) for row in wanted["packed"]],
        "free/value": [row.tobytes() for row in wanted["free"]],
        "free/shape": np.array([[2, 5]] * 3),
        "inner/ragged_flat_values": wanted["inner"],
        "inner/ragged_row_lengths_0": np.array([2, 2, 2]),
        "ragged/ragged_flat_values": np.arange(6),
        "ragged/ragged_row_lengths_0": np.array([1, 2, 3]),
        "depth16": [image_bytes(row[..., 0], "PNG") for row in wanted["depth16"]],
        "depth32": [image_bytes(row.view(np.uint8), "PNG") for row in wanted["depth32"]],
        "text": [b"a", b"", b"c"],
    }
    rlds(src / "1.0.0", group(steps=sequence(leaves)), {"train": [[{f"steps/{k}": v for k, v in stored.items()}]]})
    episode = convert()[0]
    assert [row.tolist() for row in episode["ragged"]] == [[0], [1, 2], [3, 4, 5]]
    for name, values in wanted.items():
        np.testing.assert_array_equal(episode[name][:], values, strict=True)
    assert episode["text"][:].tolist() == ["a", "", "c"]


def test_a_missing_shard_is_named_and_added_later(shard, convert, tmp_path):
    shard.rename(tmp_path / "late")
    with pytest.warns(rs.RolloutStoreWarning, match="1 shard of the split 'train'"):
        assert_paired(convert(), EXPECTED[2:], "obs/image")
    (tmp_path / "late").rename(shard)
    assert_paired(convert(), EXPECTED[2:] + EXPECTED[:2], "obs/image")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cut off"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "fails its checksum"),
        (lambda data: b"\1" + data, "corrupt"),
        (lambda data: data[: 16 + int.from_bytes(data[:8], "little")], "has 1 episodes.*lists 2"),
    ],
)
def test_damage_is_refused_or_skipped(shard, convert, damage, message):
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(rs.SourceError, match=f"{shard.name}.*{message}"):
        convert()
    with pytest.warns(rs.RolloutStoreWarning, match="skipped"):
        assert_paired(convert(on_error="skip"), EXPECTED[2:], "obs/image")


def test_other_file_formats_and_lost_descriptions_are_refused(shard, convert):
    info = shard.with_name("dataset_info.json")
    info.write_text(json.dumps({"fileFormat": "array_record"}))
    with pytest.raises(rs.SourceError, match="array_record"):
        convert()
    info.unlink()
    with pytest.raises(rs.SourceError, match=r"without dataset_info\.json"):
        convert()
    for path in shard.parent.glob("*.tfrecord*"):
        path.unlink()
    info.write_text(json.dumps({"fileFormat": "tfrecord", "splits": []}))
    with pytest.raises(rs.SourceError, match="none of its shards"):
        convert()


def test_the_older_form_of_features_json(src, convert):
    def node(kind, **content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    step = node("features_dict.FeaturesDict", action=node("tensor_feature.Tensor", shape=[], dtype="float32"))
    schema = node("features_dict.FeaturesDict", steps=node("dataset_feature.Dataset", feature=step, length=None))
    rlds(src / "1.0.0", schema, {"train": [[{"steps/action": np.float32([1, 2, 3])}]]})
    assert convert()[0]["action"][:].tolist() == [1, 2, 3]
