import datetime
import zipfile

import openpyxl
import pytest

from stepdiv.toolkit.files.problems import read_problems

HEADER = ["question", "answer"]


def write(path, formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    for cell, number_format in dict(formats).items():
        sheet[cell].number_format = number_format
    book.save(path)
    return path


def edit(path, old, new):
    """For what spreadsheets write, and openpyxl does not."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new) if "sheet1" in name else content)


def read(path, scoring=False, **options):
    return read_problems(str(path), {}, scoring=scoring, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


def test_a_workbook_gives_what_its_csv_gives(path):
    day = datetime.date(2024, 3, 1)
    write(
        path,
        notes=[["Read me first"]],
        hidden=[HEADER, ["old", 1]],
        data=[
            ["Problem"],
            [],
            [None, "ID", " Question", "Answer", "Response", "Is Correct", "added"],
            [None, 7.0, "é\n字", 1000, 18, True, day],
            [None, " "],
            [None, 8, "a_x000D_\nb", 0.1 + 0.2, "x", 0],
        ],
    )
    (clean := path.with_suffix(".csv")).write_text(
        "id,question,answer,response,correct,added\n"
        '7,"é\n字",1000,18,yes,2024-03-01\n8,"a\nb",0.3,x,no,',
        "utf-8",
    )
    found = read(path, True)
    assert ([p.place for p in found.problems], found.faults) == (["row 4", "row 6"], [])
    for got, want in zip(found.problems, read(clean, True).problems, strict=True):
        got.meta.setdefault("added", "")  # a workbook stores no blank cell
        assert vars(got) | {"place": want.place} == vars(want)


@pytest.mark.parametrize(
    ("value", "number_format", "reference"),
    [
        ("080", "@", "080"),
        (80, "000", "080"),
        (2.5, "0", "2.5"),
        (18, '"$"#,##0.00', "18"),
        (0.07, "0%", "7%"),
        (0.75, "# ?/?", "0.75"),
        (1e-7, "General", "0.0000001"),
        (123456789012345, "General", "123456789012345"),
        (6.02e23, "General", "602" + "0" * 21),
        (False, "General", "FALSE"),
    ],
)
def test_numbers_are_read_as_they_were_typed(path, value, number_format, reference):
    write(path, {"B2": number_format}, data=[HEADER, ["q", value]])
    assert read(path).problems[0].grader.reference == reference


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (datetime.date(2024, 3, 4), "is a date"),
        (datetime.time(1, 2), "is a date or time"),
        ("=1+2", "no saved result"),
        ("#N/A", "a spreadsheet's error"),
        (1234567890123450000, "more digits"),
    ],
)
def test_a_doubtful_cell_is_reported_only_where_it_matters(path, value, why):
    found = read(write(path, data=[[*HEADER, "note"], ["a", value], ["b", 1, value]]))
    assert [problem.question for problem in found.problems] == ["b"]
    assert found.faults[0].startswith("row 2: its answer") and why in found.faults[0]


def test_formulas_give_their_saved_results(path):
    write(path, data=[HEADER, ["a", 1], [], ["b", "=1+2"], ["c", '=""']])
    edit(path, b"<f>1+2</f><v />", b"<f>1+2</f><v>3</v>")
    edit(path, b'<c r="B5">', b'<c r="B5" t="str">')
    edit(path, b'<dimension ref="A1:B5"', b'<dimension ref="A1:A1"')
    assert [problem.grader.reference for problem in read(path).problems] == ["1", "3", None]


def test_of_several_sheets_one_is_chosen(path):
    write(path, train=[HEADER, ["a", 1]], test=[HEADER, ["b", 2]], notes=[["hello"]])
    with pytest.raises(ValueError, match=r"\['train', 'test'\]; choose one with --split"):
        read(path)
    with pytest.raises(ValueError, match=r"\['train', 'test', 'notes'\]"):
        read(path, split="dev")
    assert read(path, split="Test").problems[0].question == "b"


def test_a_damaged_workbook(path):
    edit(write(path, data=[HEADER, ["a", 1]]), b"</sheetData>", b"<")
    with pytest.raises(ValueError, match=r"a\.xlsx is damaged"):
        read(path)
    path.write_text("question\na")
    with pytest.raises(ValueError, match="not an xlsx workbook"):
        read(path)
