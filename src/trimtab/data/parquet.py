"""Reads the rows of a Parquet file, in memory that does not grow with it."""

from pathlib import Path
from typing import Any

from trimtab.data.columns import Columns, known_names
from trimtab.data.json_files import Values
from trimtab.errors import InputError, reason

BATCH_ROWS = 256
BUFFER_BYTES = 1 << 20  # for each column. Without one, pyarrow reads a whole row group, which may be the whole file


def read_parquet(path: Path, columns: Columns) -> Values:
    """Yield the rows, with only the columns that a record can use. If those make no record, with all, for the error."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    number = 0
    try:
        with ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            used = list(filter(columns.uses, names)) if known_names(names, columns) else None
            for batch in file.iter_batches(BATCH_ROWS, columns=used, use_threads=False):
                schema = pyarrow.schema(map(_with_times_as_text, batch.schema))
                for row in batch.cast(schema).to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield f"{path}, row {number}", without_filling(row)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{path}, row {number + 1}: not valid Parquet ({reason(error)}); save it again.") from None


def without_filling(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row without the nulls inside its cells. Arrow gives each object every key that any other has."""

    def cleared(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleared(inner) for key, inner in value.items() if inner is not None}
        return list(map(cleared, value)) if isinstance(value, list) else value

    return {name: cleared(cell) for name, cell in row.items()}


def _with_times_as_text(field: Any) -> Any:
    """Return an Arrow field with strings for its times, since Python's have no nanoseconds and no years past 9999."""
    import pyarrow
    from pyarrow import types

    if types.is_struct(field.type):
        return field.with_type(pyarrow.struct(map(_with_times_as_text, field.type)))
    if types.is_list(field.type) or types.is_large_list(field.type):
        return field.with_type(pyarrow.large_list(_with_times_as_text(field.type.value_field)))
    return field.with_type(pyarrow.string()) if types.is_temporal(field.type) else field
