"""Parquet and Arrow IPC tables. Parquet columns of fixed-size rows or of image files stream."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import ITEM_BYTES, STREAMED_RATIO, Budget, check_decoded_size
from rolloutstore.ingest.protocol import EXPORT_KEY, Attribute, Unstorable
from rolloutstore.ingest.rows import BLOCK_BYTES, FrameRows, LazyRows, from_file, row_bytes

from .pictures import image_rows, is_image

_VALUE_BYTES = 16  # a number, and its copy as an array
_MOST_IMAGES = 1024  # that are read at once


def read_parquet(path: Path) -> dict[str, Any]:
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    # As dictionaries, a text that repeats is decoded once, and can be measured before it is spelled out.
    texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and "." not in leaf.path]
    # The file is closed when the last of its arrays goes.
    file = pq.ParquetFile(
        path, metadata=metadata, read_dictionary=texts, page_checksum_verification=True, pre_buffer=False
    )
    streamed = streamed_parquet(path, metadata)
    rows, budget = metadata.num_rows, Budget(path.stat().st_size)
    chunks = [metadata.row_group(g).column(c) for g in range(metadata.num_row_groups) for c in range(len(leaves))]
    tree: dict[str, Any] = {}
    for field in file.schema_arrow:
        empty = _fixed(pa.nulls(0, field.type)) if _has_fixed_rows(field.type) else None
        if empty is not None and empty.ndim > 1:
            check_decoded_size(rows * row_bytes(empty), budget.stored, STREAMED_RATIO)
            tree[field.name] = _fixed_column(file, path, field.name, empty)
        elif (frames := image_column(streamed, path, field.name)) is not None:
            tree[field.name] = frames
        else:
            own = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{field.name}.")]
            budget.spend(sum(chunk.total_uncompressed_size + _VALUE_BYTES * chunk.num_values for chunk in own))
            column = file.read([field.name], use_threads=False).column(field.name)
            tree[field.name] = arrow_values(column.combine_chunks(), budget)
    if description := (file.schema_arrow.metadata or {}).get(EXPORT_KEY.encode()):
        tree.setdefault(EXPORT_KEY, Attribute(description))
    return _counting_indexes(file.schema_arrow, rows) | tree


def read_arrow(path: Path) -> dict[str, Any]:
    with pa.OSFile(str(path)) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader, budget = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file), Budget(path.stat().st_size)
        batches = []
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            budget.spend(2 * batch.nbytes)
            batches.append(batch)
    table = pa.Table.from_batches(batches, reader.schema)
    table.validate(full=True)
    tree = {name: arrow_values(table.column(name).combine_chunks(), budget) for name in table.column_names}
    return _counting_indexes(table.schema, len(table)) | tree


def _counting_indexes(schema: Any, rows: int) -> dict[str, NDArray[np.int64]]:
    """pandas keeps an index of evenly spaced integers, such as times, in the metadata alone."""
    noted = (schema.pandas_metadata or {}).get("index_columns", ())
    named = [index for index in noted if isinstance(index, dict) and index["name"] is not None]
    ranges = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in named}
    return {name: np.arange(own.start, own.stop, own.step) for name, own in ranges.items() if len(own) == rows}


def field_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shape of a row, for the flattened fields that note it in their metadata."""
    import pyarrow.dataset

    def shapes(fields: Any, prefix: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        for field in fields:
            if pa.types.is_struct(field.type):
                yield from shapes(field.type, f"{prefix}{field.name}/")
            elif (noted := (field.metadata or {}).get(b"shape")) is not None:
                yield prefix + field.name, tuple(int(size) for size in noted.split(b",") if size)

    return dict(shapes(pyarrow.dataset.dataset(path, format=path.suffix[1:]).schema, ""))


def _has_fixed_rows(kind: Any) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType):
        return not kind.permutation or list(kind.permutation) == sorted(kind.permutation)
    if pa.types.is_fixed_size_list(kind):
        return _has_fixed_rows(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _fixed(column: Any) -> NDArray[Any]:
    if column.null_count:
        raise SourceError("a column of arrays has missing rows. Leave it out with `drop`.")
    if isinstance(column.type, pa.FixedShapeTensorType):
        return _fixed(column.storage).reshape(len(column), *column.type.shape)
    if pa.types.is_fixed_size_list(column.type):
        values = _fixed(column.flatten())
        return values.reshape(len(column), column.type.list_size, *values.shape[1:])
    return np.asarray(column.to_numpy(zero_copy_only=False))


def arrow_values(column: Any, budget: Budget) -> Any:
    kind = column.type
    if pa.types.is_dictionary(kind):
        if kind.value_type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
            sizes = np.array([len(text or "") for text in column.dictionary.to_pylist()], np.int64)
            budget.spend(int(sizes[column.indices.drop_null().to_numpy()].sum()))
        return arrow_values(column.dictionary_decode(), budget)
    if pa.types.is_temporal(kind) and not pa.types.is_time(kind):
        return column.to_numpy(zero_copy_only=False)
    if isinstance(kind, pa.FixedShapeTensorType) and not _has_fixed_rows(kind):
        # pyarrow writes the order of the axes in one way, and reads it in another.
        return Unstorable("its tensors are stored with their axes in another order; save them from a contiguous array")
    if pa.types.is_struct(kind):
        return {field.name: arrow_values(child, budget) for field, child in zip(kind, column.flatten(), strict=True)}
    if _has_fixed_rows(kind) and not column.null_count:
        return _fixed(column)
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and not column.null_count:
        values, lengths = arrow_values(column.flatten(), budget), np.diff(column.offsets.to_numpy())
        if isinstance(values, np.ndarray) and len(lengths):
            if (lengths == lengths[0]).all():
                return values.reshape(len(column), lengths[0], *values.shape[1:])
            budget.spend(2 * ITEM_BYTES * len(column))
            return np.split(values, np.cumsum(lengths)[:-1])
    budget.spend(ITEM_BYTES * len(column) + (8 * column.nbytes if pa.types.is_nested(kind) else 0))
    return column.to_pylist()


class ForwardReader:
    """Decodes some columns of a Parquet file a batch at a time, however large its row groups are."""

    def __init__(self, file: Any, names: list[str], batch_rows: int) -> None:
        self._file, self._names, self._batch_rows = file, names, max(1, batch_rows)
        self._starts = np.cumsum([0, *(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))])
        self._batches: Iterator[Any] | None = None
        self._first, self._held = 0, pa.nulls(0)

    def batches(self, start: int, stop: int) -> list[Any]:
        """Those rows. To go back, or to a later row group, it begins again at the start of a group."""
        group, found = int(np.searchsorted(self._starts, start, "right")) - 1, []
        if self._batches is None or start < self._first or self._starts[group] > self._first + len(self._held):
            groups = range(group, self._file.num_row_groups)
            self._batches = self._file.iter_batches(self._batch_rows, groups, self._names, use_threads=False)
            self._first, self._held = int(self._starts[group]), pa.nulls(0)
        while start < stop:
            while start >= self._first + len(self._held):
                self._first, self._held = self._first + len(self._held), next(self._batches)
            found.append(self._held[start - self._first : stop - self._first])
            start += len(found[-1])
        return found


def _fixed_column(file: Any, path: Path, name: str, empty: NDArray[Any]) -> LazyRows:
    reader = ForwardReader(file, [name], BLOCK_BYTES // max(1, row_bytes(empty)))

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.concatenate([_fixed(batch.column(name)) for batch in reader.batches(start, stop)])

    return from_file(path, (file.metadata.num_rows, *empty.shape[1:]), empty.dtype, read)


def streamed_parquet(path: Path, metadata: Any = None) -> Any:
    """Without a buffer size, a row group's column would be read whole."""
    import pyarrow.parquet as pq

    return pq.ParquetFile(
        path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def image_column(file: Any, path: Path, name: str, sample: int = 0) -> FrameRows | None:
    """The frames of a column of bytes, or of Hugging Face's `{bytes, path}`, if its row `sample` is an image."""
    kind, rows = file.schema_arrow.field(name).type, file.metadata.num_rows
    if is_struct := pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
        kind = kind.field("bytes").type
    if not rows or not (pa.types.is_binary(kind) or pa.types.is_large_binary(kind)):
        return None
    size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
    reader = ForwardReader(file, [name], min(_MOST_IMAGES, BLOCK_BYTES // 4 * rows // max(1, size)))

    def data(row: int) -> bytes:
        cell = reader.batches(row, row + 1)[0].column(name)[0].as_py()
        if (found := cell["bytes"] if is_struct and cell else cell) is None:
            raise SourceError("it has no image.")
        return bytes(found)

    try:
        if is_image(data(sample)):
            return image_rows(rows, data, lambda row: f"{path}, row {row} of {name!r}", sample=sample)
    except SourceError:
        pass  # it is read as bytes instead, and refused then unless `drop` names it
    return None
