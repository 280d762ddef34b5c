"""Small robot datasets, written without the package. Each frame shows its own number, as eight black or white bars."""

import io
import json
import struct
from fractions import Fraction

import av
import google_crc32c
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from camera_data import ONE_THREAD
from PIL import Image

CAMERA = "observation.images.top"
# Encoder, and options for B-frames and keyframes that fall inside episodes.
ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0"}),
    "h264-open": ("libx264", {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}),
    "h264-long": ("libx264", {"x264-params": "keyint=250:scenecut=0"}),
    "hevc": ("libx265", {"x265-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0:log-level=0:pools=1"}),
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "6", "svtav1-params": "lp=1"}),
    "vp9": ("libvpx-vp9", {"g": "8", "crf": "20", "cpu-used": "8"}),
    "mpeg4": ("mpeg4", {"g": "8", "bf": "2", "qmax": "4"}),
}


def numbered(numbers, side=64):
    bits = (np.asarray(numbers)[:, None] >> np.arange(8)) & 1
    bars = (bits * 200 + 20).astype(np.uint8).repeat(side // 8, axis=1)
    frames = np.broadcast_to(bars[:, None, :, None], (len(bars), side, side, 3)).copy()
    frames[:, : side // 4] = (200, 90, 30)  # tells red from blue
    return frames


def numbers_of(frames):
    frames = np.asarray(frames)
    side = frames.shape[1]
    bits = frames[:, side // 2 :, side // 16 :: side // 8].mean(axis=(1, 3)) > 120
    return (bits << np.arange(8)).sum(axis=1).tolist()


def write_video(target, numbers, codec="h264", fps=30, first=0, format=None):
    """`first` is the first frame's time, in frames."""
    if not isinstance(target, io.BytesIO):
        target.parent.mkdir(parents=True, exist_ok=True)
        target = str(target)
    encoder, options = ENCODERS[codec]
    with av.open(target, "w", format) as file:
        stream = file.add_stream(encoder, Fraction(fps), options, width=64, height=64, pix_fmt="yuv420p")
        for index, pixels in enumerate(numbered(numbers), first):
            # PyAV's threads for converting would hang a worker that a later test forks.
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", **ONE_THREAD)
            frame.pts, frame.time_base = index, 1 / Fraction(fps)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def video_bytes(numbers):
    write_video(file := io.BytesIO(), numbers, format="mp4")
    return file.getvalue()


def image_bytes(pixels, format="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def images(numbers, format="JPEG"):
    return [image_bytes(frame, format) for frame in numbered(numbers)]


def actions(numbers):
    """Each step's action holds the number that its frame shows."""
    return np.stack([numbers, np.negative(numbers)], 1).astype(np.float32)


def runs(lengths):
    ends = np.cumsum(lengths)
    return [list(range(end - length, end)) for length, end in zip(lengths, ends, strict=True)]


def assert_paired(store, expected, camera=CAMERA, action="action"):
    assert [episode[action][:, 0].tolist() for episode in store] == expected
    assert [numbers_of(episode[camera][:]) for episode in store] == expected


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, **options)


def edit_parquet(path, **changes):
    """Each change is a column's new values, or None to remove it."""
    columns = pq.read_table(path).to_pydict() | changes
    write_parquet(path, {name: values for name, values in columns.items() if values is not None})


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_feature(root, key, **changes):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_info(root, features=features | {key: features.get(key, {"names": None}) | changes})


def write_depth_video(root, codes, depth_unit="mm", **scale):
    """In place of a 3.0 folder's camera."""
    with av.open(str(root / f"videos/{CAMERA}/chunk-000/file-000.mp4"), "w") as file:
        options = {"x265-params": "lossless=1:keyint=4:log-level=0:pools=1", "preset": "ultrafast"}
        stream = file.add_stream("libx265", 30, options, width=64, height=64, pix_fmt="gray12le")
        for plane in codes:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(plane, "gray12le")))
        file.mux(stream.encode(None))
    info = {"is_depth_map": True, "depth_unit": depth_unit} | {f"video.{key}": value for key, value in scale.items()}
    edit_feature(root, CAMERA, shape=[64, 64, 1], info=info)


def lerobot(root, lengths=(11, 7, 13), version="v3.0", codec="h264", fps=30, video_fps=None, per_video=(99,), first=0):
    """`codec` may be "JPEG" or "PNG" for images. `per_video` is how many episodes share a file, for each camera."""
    cameras = [CAMERA, "observation.images.wrist"][: len(per_video)]
    is_video, tasks, is_v3 = codec in ENCODERS, ["reach", "place"], version == "v3.0"
    scalar = {"shape": [1], "names": None}
    features = {
        **{
            c: {
                "dtype": "video" if is_video else "image",
                "shape": [64, 64, 3],
                "names": ["height", "width", "channels"],
            }
            for c in cameras
        },
        "observation.state": {"dtype": "float32", "shape": [2], "names": ["x", "y"]},
        "action": {"dtype": "float32", "shape": [2], "names": ["dx", "dy"]},
        "timestamp": {"dtype": "float32", **scalar},
        **{key: {"dtype": "int64", **scalar} for key in ("frame_index", "episode_index", "index", "task_index")},
    }
    tables, records, all_numbers = [], [], runs(lengths)
    for number, own in enumerate(all_numbers):
        steps = np.arange(len(own))
        columns = (
            {} if is_video else {c: [{"bytes": data, "path": "x"} for data in images(own, codec)] for c in cameras}
        )
        for key, values in (("observation.state", actions(own) / 2), ("action", actions(own))):
            columns[key] = pa.array(values.tolist(), pa.list_(pa.float32(), 2))
        columns |= {"timestamp": (steps / fps).astype(np.float32), "frame_index": steps, "index": own}
        tables.append(pa.table(columns | {"episode_index": steps * 0 + number, "task_index": steps * 0 + number % 2}))
        records.append({"episode_index": number, "tasks": [tasks[number % 2]], "length": len(own)})
    (root / "meta").mkdir(parents=True)
    if is_v3:
        data, video = (
            "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
            "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        )
        write_parquet(root / "data/chunk-000/file-000.parquet", pa.concat_tables(tables), row_group_size=9)
        for record, own in zip(records, all_numbers, strict=True):
            record |= {
                "data/chunk_index": 0,
                "data/file_index": 0,
                "dataset_from_index": own[0],
                "dataset_to_index": own[-1] + 1,
            }
        for camera, count in zip(cameras, per_video, strict=True) if is_video else ():
            for file, at in enumerate(range(0, len(lengths), count)):
                shown = [n for own in all_numbers[at : at + count] for n in own]
                write_video(
                    root / video.format(video_key=camera, chunk_index=0, file_index=file),
                    shown,
                    codec,
                    video_fps or fps,
                    first,
                )
                for record, own in zip(records[at : at + count], all_numbers[at:], strict=False):
                    place = {
                        "chunk_index": 0,
                        "file_index": file,
                        "from_timestamp": (own[0] - shown[0]) / fps,
                        "to_timestamp": (own[-1] + 1 - shown[0]) / fps,
                    }
                    record |= {f"videos/{camera}/{key}": value for key, value in place.items()}
        write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(records))
        pd.DataFrame({"task_index": [0, 1]}, index=pd.Index(tasks, dtype=object)).to_parquet(
            root / "meta/tasks.parquet"
        )
    else:
        data, video = (
            "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
            "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        )
        for number, (table, own) in enumerate(zip(tables, all_numbers, strict=True)):
            place = {"episode_chunk": number // 2, "episode_index": number}
            write_parquet(root / data.format(**place), table)
            for camera in cameras if is_video else ():
                write_video(root / video.format(video_key=camera, **place), own, codec, video_fps or fps, first)
        lines = {
            "episodes": records,
            "tasks": [{"task_index": index, "task": task} for index, task in enumerate(tasks)],
        }
        for name, rows in lines.items():
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    info = {"codebase_version": version, "robot_type": "arm", "fps": float(fps) if fps % 1 else fps, "chunks_size": 2}
    info |= {"total_episodes": len(lengths), "total_frames": sum(lengths), "total_tasks": 2}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": data, "video_path": video, "features": features})
    )
    return all_numbers


def _varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _feature(values):
    if isinstance(values, list):
        return _field(1, b"".join(_field(1, data) for data in values))
    if values.dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(_varint(int(value)) for value in values.ravel())))


def _checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tensor(dtype, *shape, encoding="none"):
    return {
        "tensor": {
            "dtype": dtype,
            "encoding": encoding,
            "shape": {"dimensions": list(map(str, shape))} if shape else {},
        }
    }


def image(dtype, *shape):
    return {"image": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}}}


def group(**features):
    return {"featuresDict": {"features": features}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


def rlds(folder, schema, splits):
    """`splits` has a list of shards for each name, and a shard is a list of examples: arrays or lists of bytes."""
    folder.mkdir(parents=True)
    for split, shards in splits.items():
        for index, shard in enumerate(shards):
            with (folder / f"toy-{split}.tfrecord-{index:05d}-of-{len(shards):05d}").open("wb") as file:
                for example in shard:
                    entries = (
                        _field(1, _field(1, key.encode()) + _field(2, _feature(v))) for key, v in example.items()
                    )
                    payload = _field(1, b"".join(entries))
                    file.write(_checked(struct.pack("<Q", len(payload))) + _checked(payload))
    listed = [{"name": name, "shardLengths": [str(len(shard)) for shard in shards]} for name, shards in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "fileFormat": "tfrecord", "splits": listed}))
    (folder / "features.json").write_text(json.dumps(schema))
