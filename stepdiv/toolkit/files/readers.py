"""Reads a file, or a Hugging Face data set, as rows of named values."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from stepdiv._extras import optional
from stepdiv.toolkit.files.limits import check_size, measure
from stepdiv.toolkit.files.parquet import read_parquet
from stepdiv.toolkit.files.table_rows import Row, numbered
from stepdiv.toolkit.files.text_files import read_csv, read_objects

CSV_SUFFIXES = (".csv", ".tsv", ".txt")


def _workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Iterator[Row]:
    from stepdiv.toolkit.files.excel import read_workbook

    return read_workbook(path, wanted, sheet)


# A new format is one more entry. A reader takes the path, and the last two of `read_rows`.
READERS: dict[tuple[str, ...], Callable[[Path, Collection[str], str | None], Iterator[Row]]] = {
    CSV_SUFFIXES: lambda path, wanted, _: read_csv(path, wanted),
    (".xlsx", ".xlsm"): _workbook,
    (".json", ".jsonl", ".ndjson"): lambda path, wanted, _: read_objects(path, wanted),
    (".parquet",): lambda path, *_: numbered(read_parquet(path)),
}


def _names_a_data_set(repository: str, subset: str) -> bool:
    """What may be a mistyped path is never sent to the Hub."""
    path = Path(repository)
    if not re.fullmatch(r"(?:\w[\w.-]*/)?\w[\w.-]*", repository) or re.search(r"[\\/]", subset):
        return False
    return bool(subset) or not (path.parent.is_dir() or path.suffix[1:2].isalpha())


def _data_set(name: str, split: str | None) -> Iterator[Row]:
    repository, _, subset = name.partition(":")
    if not (Path(repository).is_dir() or _names_a_data_set(repository, subset)):
        advice = "a data set on the Hub is given as OWNER/NAME or NAME:SUBSET"
        raise FileNotFoundError(errno.ENOENT, f"{os.strerror(errno.ENOENT)} ({advice})", name)
    try:
        splits = optional("datasets", "data").load_dataset(repository, subset or None)
    except Exception as error:  # the hub's clients raise many kinds
        raise ValueError(f"{name} is not a file, and did not load as a data set: {error}") from None
    split = split or ("test" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise ValueError(f"{name} has the splits {list(splits)}; choose one with --split")
    return numbered(splits[split])


def read_rows(source: str, wanted: Collection[str], split: str | None = None) -> Iterator[Row]:
    """
    `wanted` are keys of which a header has at least one, to tell it from a title above it.
    `split` is a data set's split, or a workbook's sheet. A row past a limit comes as a fault.
    """
    path, total = Path(source), 0
    reader = next((f for suffixes, f in READERS.items() if path.suffix.lower() in suffixes), None)
    if reader:
        check_size(path, path.stat().st_size)
    elif path.is_file():
        raise ValueError(f"{path} must end in one of {', '.join(sum(READERS, ()))}")
    for row in reader(path, wanted, split) if reader else _data_set(source, split):
        try:
            total += measure(row.values)
        except ValueError as error:
            row = Row(row.place, {}, str(error))
        if reader:
            check_size(path, total, unit="characters in its cells")
        yield row
