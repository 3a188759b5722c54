"""Tables whose cells have types of their own: Parquet and JSON Lines."""

from collections.abc import Collection

import pyarrow as pa

from hmmfix.io.read.delimited import Cells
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


def read_json_lines(source: Source) -> Cells:
    """Read an object a line. The fields of an inner object are the columns `outer.inner`."""
    import pyarrow.json

    content = source.text().encode()
    # In one block, a field gets one type for the whole file, and an error counts rows from its start.
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(content) + 1, 1 << 30))
    try:
        table = pyarrow.json.read_json(pa.BufferReader(content), options)
    except pa.ArrowException as error:
        raise ValueError(
            f"{source.name} is not JSON Lines, with an object a line and one type a field ({error})"
        ) from error
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return Cells(table, lambda row: f"{source.name}, row {row + 1}")


def require_utf8(source: Source, table: pa.Table, used: Collection[str | None]) -> None:
    """Parquet's reader does not check its strings. Bytes need be text only in a column that is used."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_read_as_text = name in used and "binary" in str(column.type)
        try:
            (column.cast(pa.large_string()) if is_read_as_text else column).validate(full=True)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{source.name}: the column {name!r} is not UTF-8 text ({error})") from error
