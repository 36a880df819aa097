"""Reads a file, or a Hugging Face data set, as rows of named values."""

from collections.abc import Collection, Iterator
from pathlib import Path

from stepdiv._extras import optional
from stepdiv.toolkit.data.parquet import read_parquet
from stepdiv.toolkit.data.rows import Row, check_size, column_key, within_limits
from stepdiv.toolkit.data.text_files import numbered, read_delimited, read_json

__all__ = ["Row", "column_key", "read_rows"]

_DELIMITED, _JSON = (".csv", ".tsv", ".txt"), (".json", ".jsonl", ".ndjson")
_WORKBOOK = (".xlsx", ".xlsm")


def _data_set(name: str, split: str | None) -> Iterator[Row]:
    repository, _, subset = name.partition(":")
    try:
        splits = optional("datasets", "data").load_dataset(repository, subset or None)
    except Exception as error:  # the hub's clients raise many kinds
        raise ValueError(f"{name} is not a file, and did not load as a data set: {error}") from None
    split = split or ("test" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise ValueError(f"{name} has the splits {list(splits)}; choose one with --split")
    return numbered(splits[split])


def _file(path: Path, wanted: Collection[str], sheet: str | None) -> Iterator[Row]:
    check_size(path, path.stat().st_size)
    if path.suffix.lower() in _DELIMITED:
        return read_delimited(path, wanted)
    if path.suffix.lower() in _JSON:
        return read_json(path, wanted)
    if path.suffix.lower() in _WORKBOOK:
        from stepdiv.toolkit.data.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(path, wanted, sheet)
    return numbered(read_parquet(path))


def read_rows(source: str, wanted: Collection[str], split: str | None = None) -> Iterator[Row]:
    """
    `wanted` are keys of which a header has at least one, to tell it from a title above it.
    `split` is a data set's split, or a workbook's sheet.
    """
    path = Path(source)
    if path.suffix.lower() in (*_DELIMITED, *_JSON, *_WORKBOOK, ".parquet"):
        return within_limits(_file(path, wanted, split), path)
    if path.is_file():
        raise ValueError(f"{path} must end in .csv, .tsv, .xlsx, .json, .jsonl or .parquet")
    return within_limits(_data_set(source, split))
