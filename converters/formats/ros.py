"""ROS bags and MCAP files. A bag is an episode, and each topic a stream.

One pass gathers the small messages. Images and point clouds stay in the bag, and are read from it as they are stored.
"""

from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.format.schema import ELEMENT_NAMES, PUBLISHED_NAMES
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import DROPPED, FileFormat, SourceEpisode, Stream, Unstorable
from rolloutstore.ingest.rows import ARRAYS, RaggedRows, blaming, taken, whole

from ..containers.bags import Bag, BagFile, Message, Topic, open_bag
from ..containers.spool import Spool, SpooledColumn
from ..read.reading import Reading
from ..read.values import Ragged, Values, as_rows, unused
from . import ros_sensors
from .ros_messages import Leaves, MessageDecoder, decoder_of

_IMAGES = {
    "sensor_msgs/msg/Image": ros_sensors.images,
    "sensor_msgs/msg/CompressedImage": ros_sensors.compressed_images,
}
_CLOUD, _JOINTS = "sensor_msgs/msg/PointCloud2", "sensor_msgs/msg/JointState"
_TRANSFORMS = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
_TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
_STATE_FIELDS = ("position", "velocity", "effort")
# What a trajectory's points call each field.
_JOINT_FIELDS = {"position": "positions", "velocity": "velocities", "acceleration": "accelerations", "effort": "effort"}
_WITHOUT_A_RATE = ("rosout", "rosout_agg", "parameter_events", "diagnostics", "diagnostics_agg", "tf_static")


@dataclass
class _Gathered:
    """The messages of one stream."""

    topic: Topic
    decoder: MessageDecoder
    spool: Spool
    received: "array[int]" = field(default_factory=lambda: array("q"))
    stamps: "array[int]" = field(default_factory=lambda: array("q"))
    places: "array[int]" = field(default_factory=lambda: array("q"))  # of a large message: its file, and its `Place`
    columns: dict[str, SpooledColumn] = field(default_factory=dict)
    joints: dict[str, None] = field(default_factory=dict)  # in the order in which they first came

    def add(self, received: int, header: Any, leaves: Leaves) -> None:
        leaves = leaves if header is None else {**leaves, "frame_id": header.frame_id}
        for key, value in leaves.items():
            if key not in self.columns:
                self.columns[key] = SpooledColumn(self.spool)
            self.columns[key].add(len(self.received), value)
        self.received.append(received)
        self.stamps.append(0 if header is None else header.stamp.sec * 10**9 + header.stamp.nanosec)

    def sorted_joints(self, names: list[str], fields: dict[str, NDArray[Any]]) -> Leaves:
        self.joints |= dict.fromkeys(names)
        order, found = sorted(range(len(names)), key=names.__getitem__), Leaves()
        for key, values in fields.items():
            if len(values) == len(order):
                found[key] = values[order]
            elif len(values):  # whose they are is unknown
                found[f"unnamed_{key}"] = values
        return found | {"name": "".join(f"{name}\n" for name in sorted(names))}

    def stream(self, name: str) -> Stream:
        """A stamp of 0 is none, and so is one that never moves."""
        received, stamps = np.array(self.received), np.array(self.stamps)
        is_stamped, stamped = stamps > 0, None
        if is_stamped.any() and (is_stamped.sum() == 1 or np.ptp(stamps[is_stamped])):
            delay = int(np.median((received - stamps)[is_stamped]))
            stamped = _seconds(np.where(is_stamped, stamps, received - delay))
        has_events = self.topic.name.strip("/") in _WITHOUT_A_RATE
        times = _seconds(received)
        return Stream(name, times if stamped is None else stamped, (), (), has_events, times)


def _seconds(nanoseconds: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(nanoseconds // 10**9 + nanoseconds % 10**9 / 1e9)


class _Scan:
    def __init__(self, bag: Bag, options: Options) -> None:
        self._options, self._spool = options, Spool()
        self._gathered: dict[str, _Gathered] = {}
        self._decoders: dict[Topic, MessageDecoder | None] = {}
        self._files: list[BagFile] = []
        self.values: Values = {}
        self.streams: list[Stream] = []
        self.names: dict[str, list[str]] = {}
        self.published: dict[str, list[str]] = {}
        for path in bag.paths:
            with blaming(path):
                self._files.append(open_bag(path))
                for message in self._files[-1].messages():
                    self._add(message)
        for name in sorted(self._gathered.keys() - self.values.keys()):
            self._finish(name, self._gathered.pop(name), bag.paths[0])

    def _decoder(self, topic: Topic) -> MessageDecoder | None:
        """None for a topic that is not stored."""
        if topic not in self._decoders:
            name, self._decoders[topic] = _name_of(topic), None
            try:
                if self._options.drops(name):
                    self.values[name] = DROPPED
                elif any(
                    own and other.name == topic.name and other.type != topic.type
                    for other, own in self._decoders.items()
                ):
                    raise SourceError("its messages have several types")
                else:
                    self._decoders[topic] = decoder_of(topic)
            except SourceError as error:
                self.values[name] = Unstorable(str(error))
        return self._decoders[topic]

    def _add(self, message: Message) -> None:
        topic, name = message.topic, _name_of(message.topic)
        if (decoder := self._decoder(topic)) is None or name in self.values:
            return
        try:
            content = decoder(message.data)
        except Exception:  # the code that is generated for a type raises nearly anything
            self.values[name] = Unstorable(f"one of its messages is corrupt, or no {topic.type} as that is defined")
            return

        def gathered(key: str) -> _Gathered:
            return self._gathered.get(key) or self._gathered.setdefault(key, _Gathered(topic, decoder, self._spool))

        header = content.header if decoder.has_header else None
        if decoder.type in _TRANSFORMS:
            for own in content.transforms:
                key = f"{name}/{own.child_frame_id.strip('/')}"
                gathered(key).add(message.received, own.header, decoder.leaves(own.transform))
        elif decoder.type in _IMAGES or decoder.type == _CLOUD:
            gathered(name).add(message.received, header, {})
            gathered(name).places.extend((len(self._files) - 1, *message.place))
        elif decoder.type == _JOINTS and content.name:
            fields = {key: getattr(content, key) for key in _STATE_FIELDS}
            gathered(name).add(message.received, header, gathered(name).sorted_joints(content.name, fields))
        elif decoder.type == _TRAJECTORY and content.joint_names and content.points:
            fields = {key: getattr(content.points[-1], own) for key, own in _JOINT_FIELDS.items()}
            goal = gathered(name).sorted_joints(content.joint_names, fields)
            gathered(name).add(message.received, header, goal | decoder.leaves(content))
        elif decoder.type != _JOINTS or any(len(getattr(content, key)) for key in _STATE_FIELDS):
            gathered(name).add(message.received, header, decoder.leaves(content))

    def _finish(self, name: str, gathered: _Gathered, path: Path) -> None:
        count, stream = len(gathered.received), gathered.stream(name)
        columns = {key: column.rows(count) for key, column in gathered.columns.items()}
        columns = {key: as_rows(Ragged(own, "")) if isinstance(own, list) else own for key, own in columns.items()}
        columns = {key: own for key, own in columns.items() if 0 not in getattr(own, "shape", ())}
        try:
            if gathered.places:
                columns = self._large_columns(gathered, f"{path}, {gathered.topic.name}") | columns
            elif gathered.joints:
                joints, columns, stream = _by_joint(columns, stream)
                named, published = [f"{name}/{key}" for key in columns if key in _JOINT_FIELDS], list(gathered.joints)
                self.names |= dict.fromkeys(named, joints)
                self.published |= dict.fromkeys(named if published != joints else (), published)
        except SourceError as error:
            self.values[name] = Unstorable(str(error).removesuffix("."))
            return
        keys = []
        for key, rows in (columns or {"count": np.arange(1, count + 1)}).items():  # an empty message only says when
            keys.append(unused(f"{name}/{key}".rstrip("/"), self.values))
            self.values[keys[-1]] = rows
        self.streams.append(stream._replace(keys=tuple(key for key in keys if isinstance(self.values[key], ARRAYS))))

    def _large_columns(self, gathered: _Gathered, place: str) -> Values:
        files, decoder, places = self._files, gathered.decoder, np.array(gathered.places).reshape(-1, 4)

        def read(row: int) -> Any:
            file, chunk, start, size = places[row].tolist()
            return decoder(files[file].read((chunk, start, size)))

        if decoder.type == _CLOUD:
            return dict(ros_sensors.clouds(len(places), read, place))
        return {"": _IMAGES[decoder.type](len(places), read, place)}


def _name_of(topic: Topic) -> str:
    return topic.name.strip("/") or "topic"


def _by_joint(columns: Values, stream: Stream) -> tuple[list[str], Values, Stream]:
    """A message may list only some joints or fields. The others keep their latest values, and are NaN before any.

    Several publishers do not start at once, so the stream begins when all that start within a second have.
    """
    listed = columns.pop("name").tolist()
    joints = sorted({joint for text in set(listed) for joint in text.splitlines()})
    places = {text: np.searchsorted(joints, text.splitlines()) for text in set(listed)}
    order = np.argsort(stream.times, kind="stable")
    for key in (key for key in _JOINT_FIELDS if key in columns):
        if len(places) == 1 and not isinstance(columns[key], RaggedRows):
            continue
        filled, latest = np.empty((len(listed), len(joints))), np.full(len(joints), np.nan)
        given = whole(columns[key])
        for at in order.tolist():
            if len(given[at]):
                if not listed[at]:
                    raise SourceError("some of its messages name their joints, and others do not")
                latest[places[listed[at]]] = given[at]
            filled[at] = latest
        columns[key] = filled
    firsts = dict(zip([listed[at] for at in order[::-1]], stream.times[order[::-1]], strict=True))
    starts = [min(time for text, time in firsts.items() if joint in text.splitlines()) for joint in joints]
    rows = np.flatnonzero(stream.times >= max(start for start in starts if start < min(starts) + 1))
    if len(rows) < len(listed) and stream.received is not None:
        received = stream.received[rows]
        stream = stream._replace(
            times=received if stream.times is stream.received else stream.times[rows], received=received
        )
        columns = {key: taken(own, rows) for key, own in columns.items()}
    return joints, columns, stream


def episodes(bag: Bag, reading: Reading) -> list[SourceEpisode]:
    options = reading.options
    sizes = [(path, path.stat().st_size) for path in bag.paths]
    scan = reading.remembered(bag.paths[0], repr((sizes, options.drop)), lambda: _Scan(bag, options))
    if not scan.streams:
        faults = [(key, own) for key, own in scan.values.items() if own.is_data]
        raise SourceError(
            f"{faults[0][0]!r} cannot be stored: {faults[0][1].reason}." if faults else "it holds no messages to store."
        )
    reading.attrs |= {key: own for key, own in ((ELEMENT_NAMES, scan.names), (PUBLISHED_NAMES, scan.published)) if own}
    for key in scan.published:
        topic, joints = key.rpartition("/")[0], ", ".join(scan.names[key])
        reading.notes.guess(f"The joints of {topic!r} are sorted by name, and not as they were published: {joints}.")
    optional = {key for key, rows in scan.values.items() if isinstance(rows, RaggedRows)}
    length = max(len(stream.times) for stream in scan.streams)
    return [SourceEpisode(length, dict(scan.values), streams=scan.streams, optional=optional)]


FORMAT = FileFormat(name="ros", recognises=lambda content: isinstance(content, Bag), episodes=episodes)
