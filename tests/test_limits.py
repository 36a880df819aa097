"""Input past a limit is refused, by a process that has too little memory to take it in."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepdiv.core.trace import container
from stepdiv.toolkit.files.limits import DEEPEST, LARGEST_FILE, LARGEST_ROW
from stepdiv.toolkit.files.problems import read_problems

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")

CAPPED = """
import json, re, resource, sys
import openpyxl, pyarrow.compute, pyarrow.parquet, stepdiv
from stepdiv.toolkit.files.problems import read_problems

pyarrow.set_cpu_count(1)
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 300_000_000,) * 2)
for path in sys.argv[1:]:
    try:
        said = stepdiv.load(path) if "stored" in path else read_problems(path, {}, scoring=False)
    except (ValueError, MemoryError) as error:
        said = error
    print(json.dumps(str(said)))
"""


def sparse(start, size):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)

    return write


def text(content):
    return lambda path: path.write_text(content)


def workbook(*pieces):
    def write(path):
        openpyxl.Workbook().save(empty := path.with_name("empty.xlsx"))
        sheet = "xl/worksheets/sheet1.xml"
        with zipfile.ZipFile(empty) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in set(old.namelist()) - {sheet}:
                new.writestr(name, old.read(name))
            before, after = old.read(sheet).split(b"</sheetData>")
            new.writestr(sheet, b"".join([before, *pieces, b"</sheetData>", after]))

    return write


def parquet(column):
    return lambda path: pq.write_table(pa.table({"question": column()}), path, store_schema=False)


def repeated():
    return pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["a" * 500_000])


def chat():
    return pa.ListArray.from_arrays([0, 10_000], pa.StructArray.from_arrays([repeated()], ["text"]))


def header(**entries):
    content = json.dumps(entries).encode()
    return lambda path: path.write_bytes(len(content).to_bytes(8, "little") + content)


def index(content):
    arrays = {"index": np.frombuffer(content.encode(), np.uint8), "token_ids:int64[]": np.arange(3)}
    return lambda path: container.write(path, "traces", 1, arrays)


def lengths(length, shape=()):
    layouts = [[["", "token_ids", "int64", shape]]]
    return index(json.dumps({"layouts": layouts, "traces": [{"layout": 0, "columns": [length]}]}))


def run(manifest):
    return lambda path: (path.mkdir(), manifest(path / "manifest.json"))


DEEP = "[" * 100_000
CASES = {
    "large.csv": (sparse(b"question\n", LARGEST_FILE + 1), "limit of 2,000,000,000 bytes"),
    "large.json": (sparse(b"[", LARGEST_FILE + 1), "limit of 2,000,000,000 bytes"),
    "long.csv": (sparse(b"question\n", 10**9), "line 2: it is over the limit of 20,000,000"),
    "long.jsonl": (sparse(b'{"question": "', 320_000_000), "line 1: it is over the limit"),
    "deep.json": (text(DEEP), "nested deeper than the limit of 100"),
    "deep.jsonl": (text(DEEP), "line 1: it is nested deeper"),
    "deep.csv": (text(f'question\n[{{"a":{DEEP}'), "line 2: it is nested deeper"),
    "packed.xlsx": (workbook(b"<row>", b"<c/>" * 5_000_000, b"</row>"), "bytes when unpacked"),
    "tall.xlsx": (workbook(b'<row r="9999999999"/>'), "limit of 1,048,576 rows"),
    "repeated.parquet": (parquet(repeated), "2,000,000,000 bytes when unpacked"),
    "nested.parquet": (parquet(chat), "2,000,000,000 bytes when unpacked"),
    "tall.parquet": (parquet(lambda: pa.nulls(20_000_001)), "limit of 20,000,000 rows"),
    "stored-header": (sparse(b"\xff\xff\xff\x7f\0\0\0\0{", 2**31 + 7), "limit of 16,000,000"),
    "stored-shape": (
        header(index={"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}),
        "truncated or damaged",
    ),
    "stored-length": (lengths(2**50), "truncated or damaged"),
    "stored-width": (lengths(1, ["a", 2**40]), "truncated or damaged"),
    "stored-deep": (index(DEEP), "truncated or damaged"),
    "stored-large-manifest": (run(sparse(b"{", 10**9)), "limit of 16,000,000"),
    "stored-deep-manifest": (run(text(DEEP)), "truncated or damaged"),
}


def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    for name, (write, _) in CASES.items():
        write(tmp_path / name)
    command = [sys.executable, "-P", "-c", CAPPED, *CASES]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    said = dict(zip(CASES, map(json.loads, lines), strict=True))
    assert {n: x for n, x in said.items() if n not in x or CASES[n][1] not in x} == {}


def test_a_row_at_a_limit_is_read_and_one_past_it_costs_no_other(tmp_path):
    def nested(depth):
        return f'{{"question": "q", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'

    long = [json.dumps({"question": "q" * size}) for size in (LARGEST_ROW - 20, LARGEST_ROW)]
    (path := tmp_path / "a.jsonl").write_text(
        "\n".join([*long, nested(DEEPEST + 1), nested(DEEPEST)])
    )
    found = read_problems(str(path), {}, scoring=False)
    assert [problem.place for problem in found.problems] == ["line 1", "line 4"]
    assert [fault[:20] for fault in found.faults] == [
        "line 2: it is over t",
        "line 3: it is nested",
    ]


def test_what_could_not_be_read_is_not_written(tmp_path):
    arrays = {"x" * container.LARGEST_HEADER: np.zeros(1)}
    with pytest.raises(ValueError, match="header over the limit"):
        container.write(tmp_path / "a", "traces", 1, arrays)
    assert not any(tmp_path.iterdir())
