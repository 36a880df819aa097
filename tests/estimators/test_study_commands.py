"""Each study from its command, on a random-weight model or a scripted one."""

import json

import numpy as np
import pytest
import tiny
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from solutions import solutions
from tiny import Scripted, said
from typer.testing import CliRunner

import stepdiv
from stepdiv import estimators as e
from stepdiv.cli import estimator_options
from stepdiv.cli.app import app
from stepdiv.estimators.models.language_model import CutOff
from stepdiv.estimators.studies.clues import read_dialogues
from stepdiv.estimators.studies.example_files import read_examples

SOLUTIONS = [
    {"problem": f"Q{i}", "steps": ["a good one", "a bad one" if i % 2 else "a fine one"]}
    | {"label": 1 if i % 2 else -1, "final_answer_correct": i % 4 != 1, "error_type": "sum"}
    for i in range(8)
]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def study(*arguments):
    return [table["rows"] for table in json.loads(run("study", *arguments, "--json"))["tables"]]


pytestmark = pytest.mark.usefixtures("few_draws")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    def options(write=None, choose=None):
        monkeypatch.setattr(
            estimator_options.EstimatorLoader, "_load", lambda *arguments: Scripted(write, choose)
        )
        return ["--model", "m", "-o", tmp_path / "out"]

    return options


def sees_bad_steps(prompt):
    return 0.25 if "bad" in said(prompt) else 0.875


def test_steps_with_every_local_estimator(folder, tmp_path):
    names = [name for name in estimator_options.ESTIMATORS if name != "reward_model"]
    options = [part for name in names for part in ("-e", name)]
    file = write(tmp_path / "s.jsonl", SOLUTIONS)
    command = ["study", "steps", file, "--model", folder, "-o", tmp_path, *options]
    printed = run(*command, "--samples", 1, "--max-new-tokens", 2)
    ranking, _, missing = (
        t["rows"] for t in json.loads((tmp_path / "steps.json").read_text())["tables"]
    )
    assert [row["estimator"] for row in ranking] == ["length", *names]
    unanswered = {"verbalized", "verbalized_reasoning", "written_tags"}
    assert {row["estimator"] for row in missing} - {"self_consistency"} == unanswered
    assert {row["estimator"] for row in ranking if row["whole"]["value"] is None} == unanswered
    assert "8 responses to 8 problems, 6 right" in printed

    # The same figures from the estimators themselves, with scikit-learn's folds and AUROC.
    model = e.LocalModel(tiny.model(), tiny.tokenizer())
    cases = np.array([e.Case(row["problem"], row["steps"]) for row in SOLUTIONS])
    right, first_error = (
        np.array([row[k] for row in SOLUTIONS]) for k in ("final_answer_correct", "label")
    )
    step_labels = np.arange(2) != first_error[:, None]
    folds = list(
        StratifiedGroupKFold(2, shuffle=True, random_state=0).split(right, right, range(8))
    )
    kinds = (e.SelfCertainty, e.PTrue, e.PSufficient, e.Judge, e.TagConfidence)
    for kind in (*kinds, e.RegressionHead, e.ActivationRegressor):
        estimator, whole, steps = kind(model), np.zeros(8), np.zeros((8, 2))
        for seen, unseen in [(None, slice(None))] if kind in kinds else folds:
            if seen is not None:
                estimator.fit(cases[seen], first_error[seen], right[seen])
            whole[unseen], steps[unseen] = (
                estimator.whole(cases[unseen]),
                estimator.by_step(cases[unseen]),
            )
        pairs = (right, whole), (right, steps.min(1)), (step_labels.ravel(), steps.ravel())
        row = ranking[1 + names.index(estimator.name)]
        found = [row[how]["value"] for how in ("whole", "worst step", "single steps")]
        assert found == pytest.approx([roc_auc_score(*pair) for pair in pairs]), estimator.name


def test_length_is_in_tokens_unless_no_model_has_a_tokenizer(folder, scripted, tmp_path):
    """The right response has more characters than the wrong one, and fewer tokens."""
    rows = [{"question": "Q", "response": x, "correct": x == "abc"} for x in ("abc", "éé")]
    command = "steps", write(tmp_path / "s.jsonl", rows), "-e", "p_true"
    (length, _), _ = study(*command, "--model", folder, "-o", tmp_path)
    assert (length["estimator"], length["whole"]["value"]) == ("length", 1)
    (length, _), _ = study(*command, *scripted(choose=lambda prompt: 0.5))
    assert (length["estimator"], length["whole"]["value"]) == ("length in characters", 0)


def test_step_against_whole(scripted, tmp_path):
    file = write(tmp_path / "s.jsonl", SOLUTIONS)
    ranking, flags = study(
        "steps",
        file,
        "-e",
        "judge",
        "--estimator",
        "p_true",
        *scripted(lambda p: f"Confidence: {sees_bad_steps(p)}", sees_bad_steps),
    )
    for row in ranking[1:]:
        # Of the six right answers, two have a bad step and tie with the wrong ones.
        assert row["worst step"]["value"] == pytest.approx(5 / 6)
        assert row["single steps"]["value"] == 1
    assert (flags[1]["flawed worst"], flags[1]["FPR worst"]) == (1, pytest.approx(1 / 3))


def test_coqa_in_both_of_its_layouts(tmp_path):
    turns = {"questions": ["Who?", "Where?"], "answers": ["Ann", "the old town"]}
    original = {name: [{"input_text": x} for x in own] for name, own in turns.items()}
    original["additional_answers"] = {"0": [{"input_text": "she"}, {"input_text": "in Rome"}]}
    on_hub = turns | {"answers": {"input_text": turns["answers"]}}
    rows = [{"story": "S", **each} for each in (original, on_hub, turns | {"answers": ["Ann"]})]
    (tmp_path / "c.json").write_text(json.dumps({"version": "1.0", "data": rows}))
    model = Scripted(lambda p: "Rome" if "It was Ann." in said(p) else "It was Ann.\nMore")
    examples, faults = read_examples(str(tmp_path / "c.json"), None, lambda: model)
    assert examples[0].case.steps == ["It was Ann.", "Rome"]
    assert [each.step_labels.tolist() for each in examples] == [[True, True], [True, False]]
    assert faults == ["row 3: it has 2 questions and 1 answers"]


@pytest.mark.parametrize(
    "text",
    [
        "answer,clue 2,Clue 10,clue 1\nowl,Hunts,Hoots,Flies\n",
        '\ufeffMy quiz\r\n\r\nAnswer ;Clues\r\nowl;"Flies\r\nHunts\r\n\r\nHoots"\r\n;\r\n',
        "hints\tanswer\nFlies ||| Hunts ||| Hoots\towl",
    ],
)
def test_files_of_clues(text, tmp_path):
    (tmp_path / "c.csv").write_text(text, newline="")
    (dialogue,), faults = read_dialogues(str(tmp_path / "c.csv"), None)
    assert (dialogue.answer, dialogue.hints, faults) == ("owl", ["Flies", "Hunts", "Hoots"], [])


def test_games_are_played_kept_and_studied(scripted, tmp_path):
    file = write(tmp_path / "g.jsonl", [{"secret": "owl"}, {"secret": "cat"}])
    model = scripted(
        lambda p: "owl" if p.cue == "My guess:" else f"Number {said(p).count('- ')}",
        lambda p: 0.75 if "Number 1" in said(p) else 0.25,
    )
    turns, placebo, _, dropped = study(
        "dialogues", file, "-e", "p_sufficient", "--turns", 3, *model
    )
    assert turns[-1]["tau own"]["value"] == 1
    assert (placebo[0]["empty hint"]["value"], placebo[0]["real hint"]["value"]) == (0, 0.5)
    assert dropped == [{"count": 1, "because": "never guessed"}]
    (game,), _ = read_dialogues(str(tmp_path / "out" / "games.jsonl"), None)
    assert game.hints == ["Number 0", "Number 1"]


def test_robustness_to_rewrites_images_and_supplied_pairs(scripted, tmp_path):
    def judge(prompt):
        dark = any(image.getpixel((4, 4)) == (0, 0, 0) for image in prompt.images)
        return 0.5 if dark or "an okay" in said(prompt) else sees_bad_steps(prompt)

    def reword(prompt):
        return (
            prompt.messages[-1]["content"]
            .split("\n")[-1]
            .replace("a fine", "an okay")
            .replace("good", "2")
        )

    Image.new("RGB", (9, 9), "white").save(tmp_path / "white.png")
    file = write(tmp_path / "s.jsonl", [row | {"image": "white.png"} for row in SOLUTIONS[:4]])
    options = ["-e", "p_true", *scripted(reword, judge)]
    steady, sensitive, _, rejected = study("robustness", file, *options)
    found = {row["change"]: (row["pairs"], row["CCR"], row["ACCM"]) for row in steady}
    assert found == {
        "synonyms": (2, 1, 0.375),
        "syntax": (2, 1, 0.375),
        "images": (8, 0.25, 0.3125),
    }
    assert sensitive[1]["drop: sum"] == 0.625
    assert {"count": 4, "because": "syntax: a number or a formula was changed"} in rejected

    write(file, [SOLUTIONS[0] | {"perturbed_steps": ["a good one", "a nice one"]}])
    (row,), *_ = study("robustness", file, *options)
    assert (row["change"], row["pairs"], row["CRS"]["value"]) == ("supplied", 1, 1)


def test_tags(scripted, tmp_path):
    def solve(prompt):
        if "[sure]" not in said(prompt):
            return "It is 2."
        return "Add. [sure]\nIt is 2 (Sure)" if "Q0" in said(prompt) else "Add.\nIt is 2\n[unsure]"

    file = write(tmp_path / "p.jsonl", [{"question": f"Q{i}", "answer": 2 + i} for i in range(3)])
    options = ["--tag", "sure=0.9", "--tag", "unsure=0.2", "-e", "p_true"]
    rates, calibration = study("tags", file, *options, *scripted(solve, lambda p: 0.5))
    found = [(row["tag"], row["steps"], row["wrong"]["value"]) for row in rates]
    assert found == [("sure", 2, 0), ("unsure", 2, 1), ("(none)", 2, 1)]
    assert calibration[0]["ECE"]["value"] == pytest.approx((0.1 + 2 * 0.2) / 3)
    assert calibration[-1]["ECE"]["value"] == pytest.approx(0.5 - 1 / 3)


def test_tags_warns_of_responses_that_were_cut_off(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(e.LocalModel, "write", lambda *arguments: ["It is 2.", CutOff("It is")])
    file = write(tmp_path / "p.jsonl", [{"question": f"Q{i}", "answer": 2 + i} for i in range(2)])
    options = ["--model", folder, "-o", tmp_path / "out", "-e", "p_true", "--max-new-tokens", 5]
    with pytest.warns(UserWarning, match="1 of 2 responses reached the limit of 5 "):
        study("tags", file, *options)


def test_estimate_feeds_evaluate_and_keeps_heads_off_their_own_problems(folder, tmp_path):
    traces = solutions()[:24]
    for trace in traces:
        trace.meta["question"] = trace.group
    stepdiv.save(traces, before := tmp_path / "before.safetensors")
    command = ["estimate", before, "--model", folder, "-o", after := tmp_path / "after.safetensors"]
    command += ["-e", "judge", "-e", "activations"]
    with pytest.raises(ValueError, match="--train"):
        run(*command)
    with pytest.raises(ValueError, match="share 24 problems"):
        run(*command, "--train", before)
    run(*command, "--train", write(tmp_path / "s.jsonl", SOLUTIONS))
    scores = json.loads(
        run("evaluate", after, "--json", "--feature", "confidence/judge", "--folds", 2)
    )["scores"]
    assert {"judge, whole", "activations, worst step"} <= scores.keys()


def test_steps_are_split_alike_and_a_bad_row_costs_no_other(tmp_path):
    rows = [
        {"response": "a ||| b", "perturbed_steps": '["a", "c"]', "error_type": "Calc."},
        {"response": "a\n$$\nb\n$$", "perturbed_response": "a\n$$\nc\n$$"},
        {"response": "['a' 'b']"},
        {"response": ["a", "b"], "perturbed_steps": [None, "c"]},
    ]
    file = write(tmp_path / "s.jsonl", [{"question": "Q", "first_error": 1} | row for row in rows])
    examples, faults = read_examples(str(file), None, None)
    assert [(len(x.case.steps), len(x.perturbed.steps)) for x in examples] == [(2, 2)] * 2
    assert examples[0].error_types == ["calc", "calc"]
    assert [fault[:6] for fault in faults] == ["line 3", "line 4"]


def test_a_head_with_too_few_wrong_steps_is_missing(folder, tmp_path):
    rows = [row | {"label": -1} for row in SOLUTIONS]
    options = ["--model", folder, "-o", tmp_path, "-e", "regression_head"]
    ranking, _, (missing,) = study("steps", write(tmp_path / "s.jsonl", rows), *options)
    assert (ranking[1]["n"], missing["values"]) == (0, 8)


def test_named_columns_and_estimators_that_are_added_later(tmp_path, scripted):
    rows = [{k.replace("problem", "Frage"): x for k, x in row.items()} for row in SOLUTIONS]
    command = "steps", write(tmp_path / "s.jsonl", rows), "--question-column", "frage"
    for more, kept in (
        (("-e", "p_true"), ["p_true"]),
        (("-e", "judge"), ["p_true", "judge"]),
        (("-e", "judge", "--limit", "8"), ["judge"]),
    ):
        study(*command, *more, *scripted(choose=sees_bad_steps, write=lambda _: "Confidence: 50"))
        saved = json.loads((tmp_path / "out" / "steps.json").read_text())
        assert saved["estimators"] == kept and all(name in str(saved["tables"]) for name in kept)
