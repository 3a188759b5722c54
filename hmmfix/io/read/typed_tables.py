"""Tables whose cells have types of their own: Parquet and JSON Lines."""

import json
from collections.abc import Collection, Iterator

import pyarrow as pa

from hmmfix.io.read.cells import as_text
from hmmfix.io.read.delimited import Cells
from hmmfix.io.reading import Reading
from hmmfix.io.source import Source


def read_parquet(source: Source) -> Cells:
    import pyarrow.parquet

    with source.binary() as file:
        try:
            table = pyarrow.parquet.ParquetFile(pa.BufferReader(file.read())).read()
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{source.name} is damaged or is not Parquet ({error})") from error
    for index, field in enumerate(table.schema):
        if pa.types.is_string_view(field.type):  # Arrow cannot pick rows from one.
            table = table.set_column(index, field.name, table[index].cast(pa.large_string()))
    return Cells(table, lambda row: f"{source.name}, row {row + 1}")


def read_json_lines(source: Source, reading: Reading) -> Cells:
    """Read an object a line. Arrow's own reader refuses NaN, as Python writes it, and rounds long keys."""
    records, lines = [], []
    for line, text in enumerate(source.text().split("\n"), 1):
        try:
            record = json.loads(text) if text.strip() else None
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(
                f"{source.name}, line {line}: it is not JSON ({getattr(error, 'msg', error)})"
            ) from error
        if isinstance(record, dict):
            records.append(dict(_fields(record)))
            lines.append(line)
        elif text.strip():
            raise ValueError(f"{source.name}, line {line}: JSON Lines has one object on each line")
    if not (names := dict.fromkeys(name for record in records for name in record)):
        raise ValueError(f"{source.name} is empty")
    columns = {name: _as_array([record.get(name) for record in records], reading) for name in names}
    return Cells(pa.table(columns), lambda row: f"{source.name}, line {lines[row]}")


def _fields(record: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """The fields of an inner object are the columns `outer.inner`."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _as_array(values: list[object], reading: Reading) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)  # NaN is missing.
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:
        return pa.array([None if value is None else as_text(value, reading.decimal) for value in values])


def require_utf8(source: Source, table: pa.Table, used: Collection[str]) -> None:
    """Parquet's reader does not check its strings. Bytes need be text only in a column that is used."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_read_as_text = name in used and "binary" in str(column.type)
        try:
            (column.cast(pa.large_string()) if is_read_as_text else column).validate(full=True)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{source.name}: the column {name!r} is not UTF-8 text ({error})") from error
