import json

import datasets
import pandas
import pyarrow.parquet
import pytest

from stepdiv.toolkit.files.problems import read_problems

ROWS = [
    {"question": "2 + 2, é?", "answer": "4", "level": "1"},
    {"question": "a\nb", "answer": "080", "level": "2"},
]
CSV = 'question,answer,level\n"2 + 2, é?",4,1\n"a\nb",080,2\n'


def read(tmp_path, name, content, scoring=False, **columns):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_problems(str(path), columns, scoring=scoring)


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def assert_rows(found):
    assert found.faults == []
    rows = [(p.question, p.grader.reference, p.meta["level"]) for p in found.problems]
    assert rows == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", CSV.encode("utf-16")),
        ("a.csv", 'My problems;;\n\n Question ;ANSWER;level\n2 + 2, é?;4;1\n;;\n"a\nb";080;2'),
        ("a.tsv", 'question\tanswer\tlevel\n2 + 2, é?\t4\t1\n"a\nb"\t080\t2'),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.json", json.dumps({"version": "1.0", "tags": ["x"], "data": ROWS})),
        ("a.json", lines(*ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.jsonl", lines(*ROWS).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", "\n" + lines(*ROWS) + "\n\n"),
        ("a.parquet", pandas.DataFrame(ROWS).to_parquet()),
    ],
)
def test_every_format_gives_the_same_problems(tmp_path, name, content):
    assert_rows(read(tmp_path, name, content))


def test_a_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "sums").mkdir()
    (folder / "train.jsonl").write_text(lines(ROWS[0]))
    (folder / "test.jsonl").write_text(lines(*ROWS))
    assert_rows(read_problems(str(folder), {}, scoring=False))
    assert len(read_problems(str(folder), {}, scoring=False, split="train").problems) == 1


@pytest.mark.parametrize(
    ("row", "question", "reference", "group"),
    [
        ({"question": "q", "answer": "2*3=<<2*3=6>>6\n#### 1,006"}, "q", "1,006", "1"),
        ({"problem": "q", "solution": "s", "answer": "\\pi", "unique_id": "u"}, "q", "\\pi", "u"),
        ({"ID": "1983-1", "Problem Number": 1, "Question": "q", "Answer": 60}, "q", "60", "1983-1"),
        ({"ID": "s", "Body": "b.", "Question": "q", "Answer": 5.0}, "b. q", "5.0", "s"),
        (
            {"question": "q", "answer": "y", "options": {"A": "x", "B": "y"}, "answer_idx": "B"},
            "q\nA. x\nB. y",
            "B",
            "1",
        ),
        (
            {"prompt": [{"role": "user", "content": "q"}]},
            [{"role": "user", "content": "q"}],
            None,
            "1",
        ),
    ],
    ids=["GSM8K", "MATH-500", "AIME", "SVAMP", "MedQA", "chat"],
)
def test_known_layouts(tmp_path, row, question, reference, group):
    (problem,) = read(tmp_path, "a.jsonl", lines(row)).problems
    assert (problem.question, problem.grader.reference, problem.group) == (
        question,
        reference,
        group,
    )


def test_processbench_and_repeated_problems(tmp_path):
    row = {"problem": "q", "steps": ["a", "b"], "final_answer_correct": True}
    rows = [row | {"id": "x", "label": -1}, row | {"id": "y", "label": 1}]
    found = read(tmp_path, "a.json", json.dumps(rows), scoring=True).problems
    assert [(p.group, p.sample, p.meta["first_error"]) for p in found] == [
        ("x", 0, -1),
        ("x", 1, 1),
    ]
    assert (found[1].response, found[1].correct) == (["a", "b"], True)


def test_several_solutions_in_a_row(tmp_path):
    row = {"question": "q", "ground_truth": "1+1=2\nA: 2"}
    row |= {name: {"is_correct": name == "big", "solution": name} for name in ("small", "big")}
    found = read(tmp_path, "a.jsonl", lines(row), scoring=True).problems
    assert [(p.meta["solver"], p.response, p.correct) for p in found] == [
        ("small", "small", False),
        ("big", "big", True),
    ]


def test_named_columns_and_labels(tmp_path):
    content = "Frage,Text,OK\na,x,TRUE\nb,x,no\nc,x,1\nd,x,\ne,x,maybe\n,x,1\nf,x,1,2"
    found = read(tmp_path, "a.csv", content, True, question="frage", response="Text", correct="OK")
    assert [problem.correct for problem in found.problems] == [True, False, True, None]
    assert [fault.split(":")[0] for fault in found.faults] == ["line 6", "line 7", "line 8"]


def test_one_bad_line_costs_no_other(tmp_path):
    found = read(tmp_path, "a.jsonl", f'{lines(ROWS[0])}\n{{"question": \n[1]\n{lines(ROWS[1])}')
    assert len(found.problems) == 2
    assert [fault[:17] for fault in found.faults] == ["line 2: it is not", "line 3: it is a l"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "it is empty"),
        ("a.jsonl", "\n", "it is empty"),
        ("a.csv", "text,answer\na,1", r"no question column among \['text', 'answer'\]"),
        ("a.tsv", "text\tanswer\na\t1", r"no question column among \['text', 'answer'\]"),
        ("a.csv", "question\na", "no response column"),
        ("a.csv", "question\né".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.csv", 'question,response\n"a,1\n', "line 2.* quote"),
        ("a.jsonl", '{"question": "q", "steps": ["a"], "label": 9}', "label 9"),
        ("a.jsonl", '{"question": "q", "response": {"text": "a"}}', "is an object"),
        ("a.jsonl", '{"question": "q", "choices": ["5", "0"], "answer": 0}', "give a letter"),
        ("a.json", "[{]", "not JSON"),
        ("a.parquet", "x", "not a Parquet file"),
        ("a.jsonl", '{"question": "a", "Question": "b"}', "differ only in letter case"),
        ("a.tsv", "prompt\tresponse\n[{'role': 'user', 'cont...\tx", "messages are cut short"),
        ("a.doc", "x", "must end in"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content, scoring=True)


@pytest.mark.parametrize(
    "answer",
    [
        *("1250,5", "1.250,5", "0,125", "2,50 €", "1.250.000", "(120)", "($1,200.50)", "120-"),
        *("#DIV/0!", "04-Mar", "1.23457E+11"),
    ],
)
def test_a_spreadsheets_unclear_number_is_reported(tmp_path, answer):
    found = read(tmp_path, "a.csv", f"question;answer\na;1,000\nb;{answer}")
    assert [problem.grader("1000").correct for problem in found.problems] == [True]
    assert found.faults[0].startswith(f"line 3: its answer {answer!r}")


def test_an_open_quote_costs_its_own_row(tmp_path):
    found = read(tmp_path, "a.csv", 'question,answer\n"open,1\nb,2\n"c, d",3\ne,4')
    assert [problem.question for problem in found.problems] == ["b", "c, d", "e"]
    assert len(found.faults) == 1


@pytest.mark.parametrize("scoring", [False, True])
def test_a_last_assistant_message_is_never_in_the_prompt(tmp_path, scoring):
    asked, told = {"role": "user", "content": "q"}, {"role": "assistant", "content": "5"}
    (problem,) = read(tmp_path, "a.jsonl", lines({"messages": [asked, told]}), scoring).problems
    assert (problem.question, problem.response) == ([asked], [told] if scoring else None)


def test_a_named_column_wins_and_a_true_label_is_no_step(tmp_path):
    row = {"question": "q", "answer": "5", "steps": ["a", "b"], "label": True}
    (problem,) = read(tmp_path, "a.jsonl", lines(row), True).problems
    assert (problem.correct, "first_error" in problem.meta) == (True, False)
    (problem,) = read(tmp_path, "a.jsonl", lines(row), True, response="answer").problems
    assert (problem.response, problem.grader.reference) == ("5", None)


def test_thousands_are_unclear_among_decimal_commas(tmp_path):
    content = "question;answer\na;1.250\nb;1,125\nc;1,000\nd;$1,2$"
    assert read(tmp_path, "a.csv", content).faults == []
    faults = read(tmp_path, "a.csv", content + "\ne;2,5").faults
    assert [fault[:6] for fault in faults] == ["line 2", "line 3", "line 6"]


def test_lists_as_pandas_writes_them(tmp_path):
    chat = [{"role": "user", "content": "It's \\pi,\nno?"}]
    rows = [{"prompt": chat, "steps": ["a", "b"], "answer": ["5"], "label": x} for x in (1, None)]
    found = read(tmp_path, "a.csv", pandas.DataFrame(rows).to_csv(), True).problems
    assert [problem.meta.get("first_error") for problem in found] == [1, None]
    assert (found[0].question, found[0].response) == (chat, ["a", "b"])
    assert found[0].grader.reference == "5"
    (problem,) = read(tmp_path, "a.csv", "question,steps\nq,['a' 'b']", True).problems
    assert problem.response == "['a' 'b']"


def test_a_question_that_looks_like_json_stays_as_typed(tmp_path):
    (problem,) = read(tmp_path, "a.tsv", 'question\tx\n["b","a"]\t1').problems
    assert problem.question == '["b","a"]'


def test_a_cell_that_says_problem_is_no_header(tmp_path):
    found = read(tmp_path, "a.csv", ",question,kind,#,%\n0,a,sum,1,2\n1,b,problem,3,4")
    assert [(p.question, p.meta["#"], p.meta["%"]) for p in found.problems] == [
        ("a", "1", "2"),
        ("b", "3", "4"),
    ]


def test_accents_encoded_two_ways_are_one_question(tmp_path):
    found = read(tmp_path, "a.csv", "question\ncaf\xe9\ncafe\u0301").problems
    assert [(problem.group, problem.sample) for problem in found] == [("1", 0), ("1", 1)]


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}, {"row_group_size": 1}],
)
@pytest.mark.parametrize("string", [pyarrow.string(), pyarrow.large_string()])
def test_chats_in_parquet(tmp_path, string, options):
    chats = [[{"role": "user", "content": content}] for content in "ab"]
    kind = pyarrow.list_(pyarrow.struct({"role": string, "content": string}))
    others = {"a.b": pyarrow.nulls(2, string), "c": pyarrow.array("xy", pyarrow.string_view())}
    table = pyarrow.table({"prompt": pyarrow.array(chats, kind), **others})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", **options)
    assert [p.question for p in read_problems(str(path), {}, scoring=False).problems] == chats


def test_an_unquoted_thousand_is_not_split_between_columns(tmp_path):
    found = read(tmp_path, "a.csv", "question,answer,level\na,1,000,\nb,2,1,\n")
    assert [problem.grader.reference for problem in found.problems] == ["2"]
    assert found.faults[0].startswith("line 2: it has 4 cells")


def test_options_that_are_numbers(tmp_path):
    (problem,) = read(tmp_path, "a.csv", 'question,options,answer\na,"[10, 20]",B').problems
    assert problem.question == "a\nA. 10\nB. 20"
