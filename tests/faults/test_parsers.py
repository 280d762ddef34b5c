"""Files that are wrong but carry right checksums reach the parsers, which must refuse them cleanly."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from faults.fault_data import SCALE, add_columns, write

import rolloutstore as rs
from rolloutstore.format.disk import crc32c, hex_crc32c
from rolloutstore.format.manifest_document import with_checksum_header
from rolloutstore.kernel import backend
from rolloutstore.writing.transaction import transaction

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 7, 2**30, 2**31, 2**47, 2**63, 10**30, 0.5, float("inf"), float("nan")),
    *("", "..", "../x.arrow", "/x.arrow", "a\0b", "\ud800", "episodes.arrow", "steps.arrow", "obs.zarr/c.0.0"),
    *("obs.zarr/zarr.json", "text", "bool", "float64", "raw", "zstd", "arrow", "obs", "note", "id", "00000000"),
    *([], {}, [1], [2**30], [2**20, 2**20], [[]], [1] * 40),
]


def document_of(path):
    document = json.loads((path / "manifest.json").read_bytes())
    del document["crc32c"]
    return document


def save(path, document):
    (path / "manifest.json").write_bytes(with_checksum_header(json.dumps(document).encode()))


def read_everything(path):
    """Whether it could all be read. Any error but the package's own is a failure."""
    try:
        store = rs.open(path)
        for episode in store:
            episode.meta, episode.source  # noqa: B018
            for name in episode:
                episode[name][:], episode.history(name)[:]
        store.verify()
    except rs.RolloutStoreError:
        return False
    return True


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.fixture
def path(tmp_path):
    path = write(tmp_path / "s", [[4], [0, 3]], capacity=5)
    add_columns(path)
    with transaction(path) as change:
        change.attach("notes", b"some bytes")
    return path


def test_fuzzed_manifests(path):
    rng, original, outcomes = random.Random(0), json.dumps(document_of(path)), []
    for _ in range(500 * SCALE):
        document = json.loads(original)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            spots = list(places(document))
            (node, key), (other, other_key), kind = rng.choice(spots), rng.choice(spots), rng.randrange(8)
            if kind == 0:
                del node[key]
            elif kind == 1 and isinstance(node, dict):
                node[str(rng.choice(ODD_VALUES))] = node.pop(key)
            elif kind < 5 and type(node[key]) is int:
                node[key] = rng.choice([node[key] + 1, node[key] - 1, node[key] * 2, node[key] + 8])
            else:
                node[key] = json.loads(json.dumps(other[other_key] if kind == 5 else rng.choice(ODD_VALUES)))
        save(path, document)
        outcomes.append(read_everything(path))
    assert 0.02 < np.mean(outcomes) < 0.5


def test_a_field_name_must_be_unicode(path):
    document = document_of(path)
    document["segments"][0]["columns"]["note"]["field"] = "\ud800"
    save(path, document)
    with pytest.raises(rs.CorruptStoreError, match="Unicode"):
        rs.open(path)


def test_fuzzed_manifest_text(path):
    rng, original = random.Random(0), json.dumps(document_of(path)).encode()
    for _ in range(200 * SCALE):
        at = rng.randrange(1, len(original))
        junk = rng.choice([rng.randbytes(rng.randrange(4)), b"[" * 100_000, b"9" * 5000, b'"', b"\\u", b"e999"])
        (path / "manifest.json").write_bytes(
            with_checksum_header(original[:at] + junk + original[at + rng.randrange(3) :])
        )
        read_everything(path)
    (path / "manifest.json").write_bytes(with_checksum_header(original))
    assert read_everything(path)


@pytest.mark.parametrize("kernel", ["avx2", "numpy"])
@pytest.mark.parametrize("codec", ["lz4", "zstd", "raw"])
def test_fuzzed_shards(tmp_path, codec, kernel, request):
    request.addfinalizer(lambda before=backend.name: backend.select(before))
    backend.select(kernel)
    path = write(tmp_path / "s", [[0]], codec=codec, row_bytes=1 << 16)
    (shard,) = path.glob("segments/*/obs.zarr/c.0.0")
    rng, original, document, outcomes = random.Random(0), shard.read_bytes(), document_of(path), []
    sound_index = np.frombuffer(original[-36:-4], "<u8").reshape(2, 2).tolist()
    for _ in range(60 * SCALE):
        data, index = bytearray(original[:-44]), np.array(sound_index, "<u8")
        for offset, size in sound_index:
            for _ in range(rng.randrange(3)):
                data[offset + rng.randrange(rng.choice([32, size]))] = rng.choice([0, 1, 255, rng.randrange(256)])
        if rng.random() < 0.4:
            index.flat[rng.randrange(4)] = rng.choice([0, 3, 4, 20, len(data), 2**63, 2**64 - 1, rng.randrange(999)])
        for offset, size in index.tolist():
            if size >= 4 and offset + size <= len(data):
                end = offset + size - 4
                data[end : end + 4] = crc32c(bytes(data[offset:end])).to_bytes(4, "little")
        checksums = b"".join(data[max(0, offset + size - 4) :][:4].ljust(4) for offset, size in index.tolist())
        shard.write_bytes(data + checksums + index.tobytes() + crc32c(index.tobytes()).to_bytes(4, "little"))
        document["segments"][0]["files"]["obs.zarr/c.0.0"]["crc32c"] = hex_crc32c(checksums + index.tobytes())
        save(path, document)
        outcomes.append(read_everything(path))
    assert any(outcomes) and not all(outcomes)


@pytest.mark.parametrize("outside", ["../{}", "{}/../{}", "{root}/{}", "..\\{}", "{}\n"])
@pytest.mark.parametrize("name", ["0000000001-2", "steps.arrow", "obs.zarr", "attachment"])
def test_a_manifest_cannot_point_outside(path, name, outside):
    document = document_of(path)
    name = document["attachments"]["notes"]["file"] if name == "attachment" else name
    text, escaping = json.dumps(document), json.dumps(outside.format(name, name, root=path.parent))
    assert f'"{name}' in text
    save(path, json.loads(text.replace(f'"{name}', escaping[:-1])))
    with pytest.raises(rs.CorruptStoreError, match="not allowed"):
        rs.open(path)


@pytest.mark.parametrize("claimed_size", [None, 2**45])
@pytest.mark.parametrize("change", [{"shape": [2**30]}, {"history": 2**30}])
def test_a_manifest_cannot_ask_for_absurd_memory(path, change, claimed_size):
    document = document_of(path)
    document["schema"]["columns"]["obs"] |= change
    for segment in document["segments"] + document["evicted"]:
        segment["columns"]["obs"]["chunk_rows"] = 1
        segment["files"]["obs.zarr/c.0.0"]["size"] = claimed_size or segment["files"]["obs.zarr/c.0.0"]["size"]
    save(path, document)
    tracemalloc.start()
    try:
        with pytest.raises(rs.CorruptStoreError):
            episode = rs.open(path)[0]
            episode.history("obs")[:], episode["obs"][:]
        assert tracemalloc.get_traced_memory()[1] < 1 << 26
    finally:
        tracemalloc.stop()
