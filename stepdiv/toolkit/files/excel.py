"""Reads a sheet of an xlsx workbook as the text that a person typed into it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from stepdiv.toolkit.files.limits import check_size
from stepdiv.toolkit.files.table_rows import AmbiguousCell, GridRow, Row, find_header, under_header

LARGEST_WORKBOOK = 500_000_000  # bytes, unpacked
MOST_ROWS = 1_048_576  # Excel's own limit
MOST_CELLS = 50_000_000

# XML costs far more memory than its bytes, and real sheets pack nowhere near this tightly.
_MOST_EXPANSION, _HARMLESS = 500, 10_000_000


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            yield
    except Exception as error:  # zip, XML and openpyxl raise many kinds
        raise ValueError(
            f"{path} is damaged, has a password, or is not an xlsx workbook ({error}); "
            "save it again as .xlsx or .csv"
        ) from None


def _check_unpacked_size(path: Path) -> None:
    """zipfile never unpacks more than a member declares."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limit = min(LARGEST_WORKBOOK, max(_HARMLESS, _MOST_EXPANSION * path.stat().st_size))
    check_size(path, size, limit, "bytes when unpacked")


def _number(value: float, number_format: str) -> str:
    """Spreadsheets keep 15 digits, so 0.1 + 0.2 is 0.3."""
    if re.match(r"(?:\[\w+\])?[+]?[0#,.]+ ?%", number_format):
        return f"{value * 100:.15g}%"
    text = f"{value:.15g}"
    if abs(value) >= 1e15 and len(text.partition("e")[0].lstrip("-")) > 13:
        return AmbiguousCell(
            str(value), "has more digits than a spreadsheet keeps; store it as text"
        )
    padded = text.isdecimal() and re.fullmatch("0+", number_format)
    return text.zfill(len(number_format)) if padded else text


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return AmbiguousCell(str(value), "is a spreadsheet's error")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        why = "is a date or time, as a spreadsheet makes of 3/4 or 1:2; store it as text"
        return AmbiguousCell(str(value).removesuffix(" 00:00:00"), why)
    return ""


def _result(formula: Any, saved: tuple[Any, ...], column: int) -> str:
    if saved[column].value is None and saved[column].data_type != "str":
        why = "is a formula with no saved result; open the workbook in a spreadsheet and save it"
        return AmbiguousCell(str(getattr(formula.value, "text", formula.value)), why)
    return _text(saved[column])


class _Workbook(ExitStack):
    """openpyxl shows either formulas or their saved results, so a formula needs a second view."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.view = path, cache(self._open)

    def _open(self, results: bool) -> Any:
        with _reading(self.path):
            book = openpyxl.load_workbook(self.path, True, data_only=results, keep_links=False)
        return self.enter_context(closing(book))

    def _rows(self, name: str, results: bool) -> Iterator[tuple[int, tuple[Any, ...]]]:
        sheet = self.view(results)[name]
        sheet.reset_dimensions()  # some programs declare the wrong ones
        rows, cells = enumerate(sheet.iter_rows(), 1), 0
        while True:
            with _reading(self.path):
                batch = list(islice(rows, 64))
            if not batch:
                return
            cells += sum(len(row) for _, row in batch)
            check_size(self.path, batch[-1][0], MOST_ROWS, "rows in a sheet")
            check_size(self.path, cells, MOST_CELLS, "cells in a sheet")
            yield from batch

    def grid(self, name: str) -> Iterator[GridRow]:
        results = self._rows(name, True)
        for number, row in self._rows(name, False):
            filled = [(i, cell) for i, cell in enumerate(row) if cell.value is not None]
            if not filled:
                continue
            has_formula = any(cell.data_type == "f" for _, cell in filled)
            saved = next(cells for n, cells in results if n == number) if has_formula else ()
            texts = [""] * (filled[-1][0] + 1)
            for i, cell in filled:
                texts[i] = _result(cell, saved, i) if cell.data_type == "f" else _text(cell)
            if any(texts[i].strip() for i, _ in filled):
                yield GridRow(number, texts)

    def choose(self, wanted: Collection[str], name: str | None) -> tuple[str, int]:
        """The sheet, and its header's row."""
        sheets = self.view(False).worksheets
        names = [sheet.title for sheet in sheets]
        if name:
            offered = [each for each in names if each.casefold() == name.casefold()]
        else:
            offered = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        headers = {
            each: header[1] for each in offered if (header := find_header(self.grid(each), wanted))
        }
        if len(headers) > 1 or not offered:
            raise ValueError(
                f"{self.path} has the sheets {list(headers) or names}; choose one with --split"
            )
        return next(iter(headers.items()), (offered[0], 0))


def read_workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Iterator[Row]:
    _check_unpacked_size(path)
    with _Workbook(path) as book:
        name, first = book.choose(wanted, sheet)
        yield from under_header(path, book.grid(name), first, "row", "name every column")
