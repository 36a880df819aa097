"""Models' and users' text stays text in what the commands print and write."""

import csv

import awkward
import pytest
from solutions import solutions
from typer.testing import CliRunner

import stepdiv
from stepdiv.cli import terminal
from stepdiv.cli.app import app


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal.out, "_width", 400)


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False, color=True)
    assert result.exit_code == 0, result.output
    return result.output


def exported(by):
    run(f"export run -o table.csv --by {by}")
    with open("table.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "command",
    [
        "show run",
        "show run --json",
        "predict run --classifier-file model --no-check-settings",
        pytest.param(
            "evaluate run --by level --folds 2 --feature length --no-check-settings",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_terminal_acts_on_nothing(command):
    traces = solutions()[:30]
    stepdiv.save_estimator(stepdiv.CorrectnessClassifier(groups="length").fit(traces), "model")
    stepdiv.save([awkward.hostile(), *traces], "run")
    text = run(command)
    assert "[bold]" in text
    assert not set(text) & set("\x1b\x9b\u202e")


def test_headings_and_labels_are_not_markup(capsys):
    with terminal.working("[/nothing]"):
        terminal.print_table([f"[/a]{awkward.ESCAPES}"], [["[/b]\ud83d"]], "[/c]")
    title, heading, _, cell = capsys.readouterr().out.split()
    assert (title, heading, cell) == ("[/c]", r"[/a]\x1b[2J\x9b31m\u202e", r"[/b]\ud83d")


def test_a_spreadsheet_runs_no_cell():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "\0=1", "＝1", "-3/4", "-"]
    harmless = ["-5", "+0.5", "-1e-5", "-1,000", "-.5", "a=1"]
    traces = [stepdiv.Trace(answer=x, meta={"=x": x, "n": -2.5}) for x in formulas + harmless]
    stepdiv.save(traces, "run")
    expected = [f"'{text}" for text in formulas] + harmless
    cells = [(row["answer"], row["'=x"], row["n"]) for row in exported("trace")]
    assert cells == [(text, text, "-2.5") for text in expected]


def test_odd_traces_show_export_and_report(tmp_path):
    traces = awkward.awkward()
    stepdiv.save(traces.values(), "run")
    assert run("show run").count("Problem") == len(traces)
    assert len(exported("step")) == sum(trace.n_steps for trace in traces.values())
    assert len(exported("token")) == sum(trace.n_tokens for trace in traces.values())
    assert "wrote 8 traces" in run("report run")
    assert '<h1 dir="auto">run</h1>' in (tmp_path / "report.html").read_text("utf-8")


def test_show_names_what_a_trace_lacks_in_words():
    unnamed = [awkward.track(text) for text in ("So 4.", "No idea.", "So 5")]
    unnamed[0].prompt, unnamed[0].settings["question_start"] = "Be brief. 2 + 2?\nassistant\n", 10
    unnamed[1].answer, unnamed[1].meta = None, {"reference": 0}
    unnamed[2].end("length")
    stepdiv.save(unnamed, "run")
    text = run("show run")
    assert "None" not in text
    assert "Trace 0: 2 + 2?\nanswer 4, not graded\n" in text
    assert "Trace 1\nno answer, not graded, expected 0\n" in text
    assert f"confidence {stepdiv.confidence(unnamed)[0]:.3f}; least sure of '4'" in text
    assert text.count("cannot be judged: cut off") == text.count("JS next: divergence") == 1
    ranked = run("show run --doubtful")
    assert ranked.index("Trace 0") < ranked.index("Trace 1") < ranked.index("Trace 2")
    with pytest.raises(ValueError, match="no problem 'None'"):
        run("show run --problem None")


def test_report_takes_a_model(tmp_path):
    stepdiv.save(solutions()[:30], "run")
    run("fit run -o model --feature length")
    run("report run -o page.html --classifier-file model --by level")
    assert "classifier that was fitted beforehand" in (tmp_path / "page.html").read_text("utf-8")
    with pytest.raises(ValueError, match="give only one"):
        run("report run --classifier-file model --confidence length")
