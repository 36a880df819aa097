"""Reads Parquet, after making sure that the file does not expand past the limits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepdiv._extras import optional
from stepdiv.toolkit.files.limits import check_size

MOST_ROWS = 20_000_000


def _repeated_bytes(array: Any) -> int:
    """The size of the strings that are kept as a dictionary, once each use has its own copy."""
    arrow, compute = optional("pyarrow", "data"), optional("pyarrow.compute", "data")
    if isinstance(array, arrow.DictionaryArray):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return compute.sum(lengths).as_py() or 0
    if isinstance(array, arrow.StructArray):
        return sum(map(_repeated_bytes, array.flatten()))
    return _repeated_bytes(array.values) if arrow.types.is_nested(array.type) else 0


def _check_expanded_size(path: Path, file: Any) -> None:
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    chunks = [[group.column(i) for i in range(group.num_columns)] for group in groups]
    check_size(path, sum(group.num_rows for group in groups), MOST_ROWS, "rows")
    # A run of equal values takes no room in the file, and at least a pointer each in memory.
    size = sum(c.total_uncompressed_size + 8 * c.num_values for group in chunks for c in group)
    check_size(path, size, unit="bytes when unpacked")
    for i, group in enumerate(chunks):
        shared = [c for c in group if c.physical_type == "BYTE_ARRAY" and c.has_dictionary_page]
        # pyarrow cannot keep a column as a dictionary once its writer went on to deltas.
        shared = [c for c in shared if not any("DELTA" in each for each in c.encodings)]
        names = [chunk.path_in_schema for chunk in shared]
        with type(file)(path, metadata=file.metadata, read_dictionary=names) as compact:
            columns = compact.read_row_group(i, names).columns
        size += sum(_repeated_bytes(array) for column in columns for array in column.chunks)
        size -= sum(chunk.total_uncompressed_size for chunk in shared)
        check_size(path, size, unit="bytes when unpacked")


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    arrow, parquet = optional("pyarrow", "data"), optional("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            _check_expanded_size(path, file)
            for batch in file.iter_batches(256):
                yield from batch.to_pylist()
    except (arrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a Parquet file ({error})") from None
