import gzip
import json

import datasets
import pytest

from stepdiv.toolkit.files import text_files
from stepdiv.toolkit.files.limits import LARGEST_REPLY, LARGEST_ROW
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.text_files import read_json, read_log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_archive_that_is_cut_short_gives_its_whole_lines_and_a_report(tmp_path, encoding):
    lines = "".join(json.dumps({"n": n, "cube": n**3}) + "\n" for n in range(3000))
    packed, counts = gzip.compress(lines.encode(encoding)), []
    for size in (5, len(packed) // 2, len(packed) - 4):
        (path := tmp_path / "log.jsonl.gz").write_bytes(packed[:size])
        *whole, last = read_log(path)
        assert [row.values for row in whole] == [{"n": n, "cube": n**3} for n in range(len(whole))]
        assert last.place == f"line {len(whole) + 1}" and "cut short" in last.fault
        counts.append(len(whole))
    assert counts[0] == 0 and 1400 < counts[1] < 1700 and counts[2] == 3000


@pytest.mark.parametrize("read", [read_log, lambda path: read_json(path, ["n"])])
def test_a_field_nested_too_deep_costs_only_its_line(tmp_path, read):
    deep = f'{{"n": {"[" * 500}{"]" * 500}}}'
    (path := tmp_path / "log.json").write_text(f'{{"n": 1}}\n{deep}\n{{"n": 3}}')
    first, second, third = read(path)
    assert (first.values, third.values) == ({"n": 1}, {"n": 3}) and "deeper" in second.fault


def test_a_line_may_hold_a_reply_of_128_000_tokens_with_the_top_20(tmp_path, monkeypatch):
    token = {"token": " therefore", "logprob": -12.345678901234567, "bytes": [*b" therefore"]}
    assert 128_000 * len(json.dumps(token | {"top_logprobs": [token] * 20})) < LARGEST_REPLY
    (path := tmp_path / "log.jsonl").write_text(json.dumps({"n": "x" * LARGEST_ROW}) + '\n{"n": 2}')
    assert [row.fault for row in read_log(path)] == [None, None]
    monkeypatch.setattr(text_files, "LARGEST_REPLY", 1_000_000)
    long, short = read_log(path)
    assert "limit of 1,000,000" in long.fault and short[:2] == ("line 2", {"n": 2})


def test_a_mistyped_path_does_not_go_to_the_hub(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or {"test": []})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    mistyped = ["problms", "problems.cvs", "data/problms", "./x", "../x", "/x/y", "~/x", "a/b/c"]
    for name in [*mistyped, "dta/x.cvs", "dta/x.csv", "C:\\x\\y", "C:/x", "my data/x"]:
        with pytest.raises(FileNotFoundError):
            list(read_rows(name, []))
    for name in ("owner/set", "owner/set-v1.0:main", "set:main"):
        list(read_rows(name, []))
    assert asked == [("owner/set", None), ("owner/set-v1.0", "main"), ("set", "main")]
