"""Decodes a bag's messages by the definitions that it carries, and flattens them into named numbers and texts."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError, missing_extra

from ..containers.bags import Topic

Leaves = dict[str, NDArray[Any] | str]
_DTYPES = {"byte": "int8", "char": "uint8", "octet": "uint8", "float128": "float64"}
_VECTORS = (("x", "y", "z"), ("x", "y", "z", "w"))
_TIMES = ("builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration")
_WITH_FREE_FORM = ("rcl_interfaces/", "diagnostic_msgs/", "visualization_msgs/")  # their lists have no one shape
_PLACEHOLDER = "structure_needs_at_least_one_member"


class MessageDecoder:
    """For one type of message."""

    def __init__(self, type_name: str, encoding: str, definition: str, is_idl: bool) -> None:
        try:
            from rosbags import typesys
        except ImportError as error:
            raise missing_extra("Reading a ROS bag or an MCAP file", "ros") from error

        self.type = re.sub(r"^([^/]+)/([^/]+)$", r"\1/msg/\2", type_name)
        if encoding not in ("ros1", "cdr"):
            raise SourceError(f"its messages are encoded as {encoding!r}, and only those of ROS 1 and ROS 2 are read")
        is_defined = bool(definition.strip()) or encoding == "ros1"  # ROS 2 has saved its definitions only since Iron
        store = typesys.get_typestore(typesys.Stores.EMPTY if is_defined else typesys.Stores.ROS2_HUMBLE)
        unknown = f"the bag does not define its type, {type_name}, in full"
        try:
            if is_defined and is_idl:
                for text in filter(str.strip, re.split(r"={80}\nIDL: .*\n", definition)):
                    store.register(typesys.get_types_from_idl(text))
            elif is_defined:
                store.register(typesys.get_types_from_msg(definition, self.type))
            store.get_msgdef(self.type)
        except (typesys.TypesysError, KeyError) as error:
            raise SourceError(unknown) from error
        self._decode = store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr
        self._fields: dict[str, list[Any]] = {name: own[1] for name, own in store.fielddefs.items()}
        self.has_header = any(
            name == "header" and kind[1] == "std_msgs/msg/Header" for name, kind in self._fields[self.type]
        )

    def __call__(self, data: bytes) -> Any:
        return self._decode(data, self.type)

    def leaves(self, message: Any, prefix: str = "") -> Leaves:
        """Without the message's own header."""
        found: Leaves = {}
        for name, kind in self._fields[message.__msgtype__]:
            if name != _PLACEHOLDER and (prefix or name != "header" or kind[1] != "std_msgs/msg/Header"):
                found |= self._flattened(getattr(message, name), kind, prefix + name)
        return found

    def _flattened(self, value: Any, kind: Any, key: str) -> Leaves:
        if isinstance(value, str | np.ndarray):
            return {key: value}
        if isinstance(value, list):
            return self._listed(value, kind[1][0], key)
        if not isinstance(kind[1], str):
            return {key: np.array(value).astype(_DTYPES.get(kind[1][0], kind[1][0]))}
        if kind[1] in _TIMES:
            return {key: np.array(value.sec + value.nanosec / 1e9)}
        names = tuple(name for name, _ in self._fields[kind[1]])
        if names in _VECTORS and isinstance(value.x, float):
            dtype = self._fields[kind[1]][0][1][1][0]
            return {key: np.array([getattr(value, name) for name in names], dtype)}
        return self.leaves(value, f"{key}/")

    def _as_data(self, value: Any) -> Any:
        """For `json.dumps`."""
        if isinstance(value, np.ndarray):
            return value.tolist()
        return {name: getattr(value, name) for name, _ in self._fields[value.__msgtype__]}

    def _listed(self, values: list[Any], kind: Any, key: str) -> Leaves:
        """Each field of a list of messages gets a row for each of them."""
        if self.type.startswith(_WITH_FREE_FORM):
            return {key: json.dumps(values, default=self._as_data, ensure_ascii=False)}
        items = [self._flattened(value, kind, key) for value in values]
        found: Leaves = {}
        for name in dict.fromkeys(name for own in items for name in own):
            rows = [own.get(name, np.zeros(0)) for own in items]
            if any(isinstance(row, str) for row in rows):
                found[name] = json.dumps([row if isinstance(row, str) else "" for row in rows], ensure_ascii=False)
            elif len({np.shape(row) for row in rows}) == 1:
                found[name] = np.stack(rows)
            else:
                found[f"{name}_json"] = json.dumps([np.asarray(row).tolist() for row in rows])
        return found


# A type's code is generated, which takes longer than reading a short bag.
_decoder = lru_cache(maxsize=256)(MessageDecoder)


def decoder_of(topic: Topic) -> MessageDecoder:
    return _decoder(topic.type, topic.encoding, topic.definition, topic.is_idl)
