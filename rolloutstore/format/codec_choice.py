"""What `codec=` means for each column."""

from collections.abc import Iterable, Mapping

from rolloutstore.arguments import EVERY_COLUMN, check_keys, groups_of
from rolloutstore.errors import ArgumentError
from rolloutstore.format.codecs import registry
from rolloutstore.format.codecs.chunks import AUTO
from rolloutstore.format.codecs.parts import PARTS
from rolloutstore.format.codecs.table import ARROW
from rolloutstore.format.schema import Column, is_wide
from rolloutstore.format.segment import Location
from rolloutstore.format.storage import Encoding
from rolloutstore.messages import inform

CodecArgument = str | Mapping[str, str]
KEEP = "keep"


def codec_names() -> list[str]:
    return [AUTO.name, KEEP, *(name for name, codec in registry().items() if codec.is_offered)]


def lossless_codecs() -> list[str]:
    """Those for wide columns."""
    return [name for name in codec_names() if name in registry() and not registry()[name].is_lossy]


def automatic(column: Column) -> Encoding:
    return Encoding(AUTO if is_wide(column) else ARROW, {}, True)


def encoding_of(location: Location) -> Encoding:
    return Encoding(registry()[location.codec], location.settings, location.automatic)


class CodecChoice:
    """One codec's name, or a dict from a column or a group to one. The key "*" stands for all other columns."""

    def __init__(self, argument: CodecArgument | None) -> None:
        given = {} if argument is None else argument if isinstance(argument, Mapping) else {EVERY_COLUMN: argument}
        self._encodings = {key: _parse(text) for key, text in given.items()}

    def check_names(self, names: Iterable[str]) -> None:
        check_keys("codec", self._encodings.keys() - {EVERY_COLUMN}, names)

    def named_for(self, name: str, column: Column) -> Encoding | None:
        """None if the choice says nothing of this column."""
        for key in (*groups_of(name), EVERY_COLUMN):
            if encoding := self._encodings.get(key):
                if encoding.codec is AUTO:
                    return automatic(column)._replace(keeps_loose_files=encoding.keeps_loose_files)
                if key == name:
                    encoding.codec.check_column(name, column)
                if key == name or encoding.codec.suits(name, column):
                    return encoding
        return None

    def encoding_for(self, name: str, column: Column) -> Encoding:
        return self.named_for(name, column) or automatic(column)

    def lossy_columns(self, columns: Mapping[str, Column]) -> dict[str, str]:
        """Those that get a lossy codec, with its name."""
        codecs = {name: self.encoding_for(name, column).codec for name, column in columns.items()}
        return {name: codec.name for name, codec in codecs.items() if codec.is_lossy}

    def list_lossy(self, columns: Mapping[str, Column]) -> None:
        """Says which columns a lossy codec applies to, unless each was named."""
        for key, encoding in self._encodings.items():
            if encoding.codec.is_lossy and key not in columns:
                names = [name for name, column in columns.items() if self.named_for(name, column) is encoding]
                listed = ", ".join(map(repr, names)) or "no column: it is for uint8 RGB frames, and grey ones by name"
                inform(f"{encoding.codec.name} is lossy, and applies to {listed}.")


def _parse(text: object) -> Encoding:
    name, colon, option = text.partition(":") if isinstance(text, str) else ("", "", "")
    if name not in codec_names():
        raise ArgumentError(
            f"codec must be one of {', '.join(codec_names())}, or a dict from columns to those, not {text!r:.80}."
        )
    codec = registry().get(name, AUTO)
    return Encoding(codec, codec.settings(option if colon else None), codec is AUTO, name == KEEP)


def has_encoded_frames(location: Location) -> bool:
    return encoding_of(location).codec.is_lossy or location.codec == PARTS.name
