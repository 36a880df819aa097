"""A review list goes to a spreadsheet and comes back, perhaps some releases later."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
from commands import run
from solutions import solutions

import stepdiv
from stepdiv.toolkit.files.verdicts import WithVerdicts, trace_id

STORED = Path(__file__).with_name("review_lists")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def batch(logprob=-0.5, question=None):
    """Short answers under the ids 0, 1 and 2, with no prompts."""
    traces = []
    for group, word in enumerate(["Oui", "Non", "Peut-être"]):
        (trace,) = stepdiv.from_completion({"tokens": [word], "logprobs": [logprob - group]})
        traces.append(replace(trace, group=str(group), meta={"question": question}))
    return traces


def reviewed(traces):
    stepdiv.save(traces, "run")
    run("review", "run", "--budget", "100%")
    with open("review.csv", encoding="utf-8-sig", newline="") as file:
        return [row | {"verdict": "right"} for row in csv.DictReader(file)]


def save(rows, name, encoding="utf-8", order=list, delimiter=","):
    with open(name, "w", encoding=encoding, errors="replace", newline="") as file:
        writer = csv.DictWriter(file, order(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("version", [1, 2])
def test_a_list_of_each_version_is_read(version):
    traces = WithVerdicts(stepdiv.load(STORED / "traces.safetensors"), STORED / f"{version}.csv")
    assert [trace.label for trace in traces] == [True, False, None]
    assert [trace_id(trace) in traces.verdicts for trace in traces] == [True, True, False]


def test_lists_of_two_versions_must_not_disagree():
    Path("2.csv").write_text(
        (STORED / "2.csv").read_text("utf-8").replace("wrong", "right"), "utf-8"
    )
    with pytest.raises(ValueError, match="their verdicts differ"):
        list(WithVerdicts(stepdiv.load(STORED / "traces.safetensors"), STORED / "1.csv", "2.csv"))


@pytest.mark.parametrize("next_day", [{"logprob": -0.25}, {"question": "Is it open?"}])
def test_verdicts_are_refused_on_another_batch_with_the_same_ids_and_answers(next_day):
    save(reviewed(batch()), "filled.csv")
    assert len(stepdiv.read_labels(batch(), "filled.csv")) == 3
    with pytest.raises(ValueError, match="3 verdicts on traces that are not among these"):
        stepdiv.read_labels(batch(**next_day), "filled.csv")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "mac-roman", "utf-16"])
def test_a_list_opens_in_excel_and_reads_back_however_it_is_saved(encoding):
    long = replace(solutions(1)[0], meta={"question": "é😀" * 72_000 + "?"})
    rows = reviewed([*batch(), long])
    assert Path("review.csv").read_bytes().startswith(b"\xef\xbb\xbftrace_id,verdict,")
    assert "Peut-être" in [row["response"] for row in rows]
    longest = max((cell for row in rows for cell in row.values()), key=len)
    assert len(longest.encode("utf-16-le")) <= 2 * 32_767 and longest.endswith("é😀?")
    save(rows, "filled.csv", encoding, delimiter=";")
    assert len(stepdiv.read_labels(stepdiv.load("run"), "filled.csv")) == 4
    run("export", "run", "-o", "all.csv", "--by", "trace")
    exported = Path("all.csv").read_text("utf-8")
    assert exported.startswith("group") and long.meta["question"] in exported


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_list_whose_columns_were_moved_is_not_overwritten(encoding):
    save(reviewed(batch()), "filled.csv", encoding, order=lambda row: [*reversed(row)])
    with pytest.raises(ValueError, match="is a review list"):
        run("export", "run", "-o", "filled.csv")
    for name in ("table.csv", "table.parquet") * 2:
        run("export", "run", "-o", name)
