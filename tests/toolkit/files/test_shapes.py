"""The layouts of public data sets, in each kind of file that people keep them in."""

import json

import pandas
import pytest

from stepdiv.toolkit.files.problems import read_problems

METALS = ["iron", "tin", "gold"]
ASKED = "Which?\nA. iron\nB. tin\nC. gold"
CHAT = [{"role": "user", "content": "Which?"}]
LISTED = [{"label": label, "text": text} for label, text in zip("ABC", METALS, strict=True)]

SHAPES = {
    "ARC": (
        {"question": "Which?", "choices": {"text": METALS, "label": [*"ABC"]}, "answerKey": "C"},
        ASKED,
        "C",
    ),
    "ARC with numbers": (
        {"question": "Which?", "choices": {"text": METALS, "label": [*"123"]}, "answerKey": "3"},
        ASKED,
        "C",
    ),
    "an object": (
        {"question": {"stem": "Which?", "choices": LISTED, "answerKey": "C"}},
        ASKED,
        "C",
    ),
    "MMLU": ({"question": "Which?", "choices": METALS, "answer": 2}, ASKED, "C"),
    "columns": (
        {"question": "Which?", **dict(zip("ABC", METALS, strict=True)), "answer": "C"},
        ASKED,
        "C",
    ),
    "MedQA": (
        {"question": "Which?", "options": METALS, "answer": "gold", "answer_idx": "C"},
        ASKED,
        "C",
    ),
    "options that are letters": (
        {"question": "Which?", "options": ["B", "C"], "answer": "B", "answer_idx": "A"},
        "Which?\nA. B\nB. C",
        "A",
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "Which?"}], "answer": "tin"},
        CHAT,
        "tin",
    ),
    "parts": (
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Which?"}]}]},
        CHAT,
        None,
    ),
    "BBH": ({"input": "Which?", "target": "] )"}, "Which?", "] )"),
    "Alpaca": ({"instruction": "Choose.", "input": "Which?"}, "Choose.\n\nWhich?", None),
    "aliases": ({"question": "Which?", "answer": ["gold", "Au"]}, "Which?", ["gold", "Au"]),
    "TriviaQA": (
        {"question": "Which?", "answer": {"value": "gold", "aliases": ["Au"]}},
        "Which?",
        ["gold", "Au"],
    ),
    "verl": ({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "7"}}, CHAT, "7"),
    "columns that agree": (
        {"question": "Which?", "answer": "3+4\n#### 7", "target": 7},
        "Which?",
        "7",
    ),
}


def read(tmp_path, rows, suffix=".jsonl", scoring=False, **named):
    path, table = tmp_path / f"rows{suffix}", pandas.DataFrame(rows)
    if suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        (table.to_csv if suffix == ".csv" else table.to_parquet)(path, index=False)
    return read_problems(str(path), named, scoring=scoring)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape(tmp_path, shape, suffix):
    row, question, reference = SHAPES[shape]
    (problem,) = read(tmp_path, [row], suffix).problems
    assert (problem.question, problem.grader.reference) == (question, reference)


def test_two_references_that_differ_are_both_named(tmp_path):
    rows = [
        {"input": "a", "answer": "1", "target": "1"},
        {"input": "b", "answer": "2", "target": "3"},
    ]
    with pytest.raises(ValueError, match=r"'answer' and 'target'.*line 2.*--answer-column"):
        read(tmp_path, rows)
    assert [p.grader.reference for p in read(tmp_path, rows, answer="target").problems] == [
        "1",
        "3",
    ]


def test_a_dotted_name_reads_inside_any_object(tmp_path):
    rows = [{"item": {"ask": "Which?", "key": {"gold": 7}, "level": 2}}]
    (problem,) = read(tmp_path, rows, question="item.ask", answer="item.key.gold").problems
    assert (problem.question, problem.grader.reference) == ("Which?", "7")
    assert problem.meta["item.level"] == 2
    with pytest.raises(ValueError, match="list or an object"):
        read(tmp_path, rows, question="item")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"question": "q", "choices": ["2", "4", "6"], "answer": 2}],
            "text of option A or the place of option C",
        ),
        (
            [{"question": q, "choices": METALS, "answer": i} for i, q in enumerate("abc", 1)],
            "from 1, as in line 3",
        ),
        ([{"question": {"body": "q", "key": 1}}], r"no question column among \['question.body'"),
        ([{"question": "q", "answer": {"key": 1}}], "--answer-column answer.key"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "such as an image"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, rows)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    "row",
    [
        {
            "doc": {"question": "q", "answer": "x\n#### 7"},
            "target": "7",
            "resps": [["7\nyes", "8"]],
        },
        {"question": "q", "answer": 7, "generations": ["7\nyes", "8"]},
        {"question": "q", "answer": 7, "responses": ["7\nyes", "8"], "correct": [True, False]},
    ],
)
def test_a_list_of_responses_is_as_many_samples(tmp_path, row, suffix):
    found = read(tmp_path, [row], suffix, scoring=True).problems
    assert [(p.question, p.sample, p.response) for p in found] == [
        ("q", 0, "7\nyes"),
        ("q", 1, "8"),
    ]
    assert [p.correct for p in found] == row.get("correct", [None, None])
    assert found[0].grader.reference == "7"


def test_a_short_row_is_reported(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,answer,level\na,1,2\nb,2\nc,3,\n")
    found = read_problems(str(path), {}, scoring=False)
    assert [problem.question for problem in found.problems] == ["a", "c"]
    assert found.faults[0].startswith("line 3: it has 2 cells and the header 3")
