import csv
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import real
from commands import run, save_model, sums, write
from solutions import solutions

import stepdiv
from stepdiv.cli import doctor
from stepdiv.core.ops import backend_torch
from stepdiv.hosts import loading

OLD_RUN = Path(__file__).parent.parent / "toolkit" / "runs" / "files" / "run-v1"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_model()


@pytest.fixture
def a_real_model(monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *arguments, **more: real.load())


def test_generate_grades_skips_and_goes_on(a_real_model):
    rows = [
        {"question": "Say 7.", "answer": 7, "level": 3},
        {"question": "x " * 9000},
        {"question": "Hi"},
    ]
    command = (
        "generate",
        *write(*rows),
        "--max-new-tokens",
        4,
        "--samples",
        2,
        "--system",
        "Be brief.",
    )
    assert run(*command, "--limit", 1)["traces"] == 2
    result = run(*command)
    assert result["skipped"][0].startswith("line 2: the prompt has 90")
    traces = stepdiv.load("run")
    assert [(t.group, t.sample) for t in traces] == [("1", 0), ("1", 1), ("3", 0), ("3", 1)]
    assert [t.label for t in traces] == [t.answer == "7" for t in traces[:2]] + [None, None]
    assert traces[0].meta["level"] == 3
    assert "Be brief." in traces[0].prompt


def test_sfc_past_the_memory_limit_is_recovered():
    options = ("--max-new-tokens", 6, "--steps", 1)
    run("generate", *write({"question": "Count."}), *options, "--sfc-memory-mb", 0)
    run("generate", *write({"question": "Count."}), *options, "-o", "roomy")
    (recovered,), (whole,) = stepdiv.load("run"), stepdiv.load("roomy")
    assert (recovered.sfc_missing, recovered.finish_reason) == (False, "length")
    np.testing.assert_allclose(recovered.sfc["js"], whole.sfc["js"], atol=1e-3)


def test_the_probes_rescore_a_whole_batch_and_change_no_other_number(monkeypatch):
    command = ("generate", *write(*sums(3)), "--max-new-tokens", 6, "--steps", 2)
    run(*command, "-o", "plain")
    monkeypatch.setattr(stepdiv, "score", spy := Mock(wraps=stepdiv.score))
    run(*command, "--answer-probe", "--hidden-states")
    assert spy.call_count == 1
    for probed, plain in zip(stepdiv.load("run"), stepdiv.load("plain"), strict=True):
        for name in ("text", "group", "answer", "label", "finish_reason"):
            assert getattr(probed, name) == getattr(plain, name)
        assert {"hidden", "answer/entropy"} < probed.steps.keys()
        np.testing.assert_allclose(probed.tokens["entropy"], plain.tokens["entropy"], atol=1e-4)


def test_score_with_every_signal():
    row = {"question": "2+2?", "response": "2+2=<<4>>4\nSo 4.", "answer": 4}
    signals = (
        "--answer-probe",
        "--hidden-states",
        "--exclude",
        "<<",
        ">>",
        "--token-class",
        "so=S",
    )
    result = run("score", *write(row, row | {"correct": False}), *signals)
    assert (result["right"], result["wrong"]) == (1, 1)
    trace = stepdiv.load("run")[0]
    assert trace.steps["hidden"].shape == (2, 32)
    assert trace.steps["so/weight"].tolist() == [0, 1]
    assert np.isfinite(trace.csd["answer/js"]).all()
    assert not trace.tokens["included"].all()


def test_a_run_of_format_version_1_shows_and_exports():
    text = run("show", OLD_RUN)
    assert "[bold]" in text and "<- shakiest" in text
    (shown,) = run("show", OLD_RUN, "--problem", "p", "--json")
    run("export", OLD_RUN, "-o", "steps.csv")
    rows = list(csv.DictReader(Path("steps.csv").read_text().splitlines(keepends=True)))
    assert [row["text"] for row in rows] == ["'=2+2 [bold]\n", "So 4."]
    assert [float(row["logprob"]) for row in rows] == pytest.approx(shown["steps"]["logprob"])


def test_fit_predict_and_filter():
    stepdiv.save(solutions(240), "seen")
    stepdiv.save(solutions(seed=1), "unseen")
    assert run("fit", "seen", "-o", "gate", "--risk", 0.2, "--json")["bound"] <= 0.2
    verdicts = run("predict", "unseen", "--classifier-file", "gate", "--json")
    run(
        "predict",
        "unseen",
        "--classifier-file",
        "gate",
        "--accepted-only",
        "-o",
        "kept.safetensors",
    )
    accepted = [verdict["group"] for verdict in verdicts if verdict["accepted"]]
    assert 0 < len(accepted) < len(verdicts)
    assert [trace.group for trace in stepdiv.load("kept.safetensors")] == accepted
    run("fit", "seen", "-o", "steps", "--classifier", "steps")
    assert (
        "predicted_first_error"
        in run("predict", "unseen", "--classifier-file", "steps", "--json")[0]
    )
    with pytest.raises(ValueError, match="not a gate"):
        run("predict", "unseen", "--classifier-file", "steps", "--accepted-only")


def test_evaluate(few_draws):
    stepdiv.save(solutions(), "run")
    report = run("evaluate", "run", "--by", "level", "--folds", 3, "--json")
    scores = report["scores"]
    assert scores["logistic classifier"]["auroc_interval"][0] > 0.85 > scores["length"]["auroc"]
    assert report["by"]["level"]["1"]["traces"] == 60
    assert report["first_error"]["worst step's classifier"]["f1"] > 0.8
    stepdiv.save(solutions(30), "few")
    text = run("evaluate", "few", "--divergence-table", "--classifier", "logistic", "--folds", 2)
    assert "mean entropy" in text and "sfc/hellinger" in text


def test_the_demo():
    text = run("demo", "--problems", 4, "--model", "tiny", "-o", "demo.safetensors")
    assert "backend" in text and "entropy" in text and "Problem 4" in text
    assert [trace.group for trace in stepdiv.load("demo.safetensors")] == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="a folder that exists"):
        run("demo", "--model", "never-loaded", "-o", "absent/demo.safetensors")


def test_doctor_passes_and_can_fail(monkeypatch, quick_interpreter):
    checks = run("doctor", "--json")["backends"]
    assert {c["status"] for c in checks if c["backend"] in ("cpu", "torch")} == {"ok"}
    right = backend_torch.divergences
    monkeypatch.setattr(backend_torch, "divergences", lambda *given: right(*given) * 1.001)
    assert "FAILED" in run("doctor", code=1)


def test_doctor_sees_a_wrong_gradient(monkeypatch):
    right = backend_torch._by_logits
    monkeypatch.setattr(backend_torch, "_by_logits", lambda *given: right(*given) * 1.001)
    assert doctor._check("torch", "cpu")["detail"].startswith("worst error")
    assert doctor._check("torch", "cpu")["status"] == "FAILED"


def test_an_error_is_one_line():
    command = [sys.executable, "-P", "-m", "stepdiv", "show", "nowhere"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "nowhere" in result.stderr


def test_a_classifier_replaces_only_a_classifier():
    stepdiv.save(solutions(40), "run")
    Path("log.jsonl").write_text("{}")
    with pytest.raises(ValueError, match="is no classifier"):
        run("fit", "run", "-o", "log.jsonl")
    assert Path("log.jsonl").read_text() == "{}"
    for count in (1, 2):
        run(
            "fit",
            "run",
            "-o",
            "fitted",
            *["--feature", "length", "--feature", "numbers"][: 2 * count],
        )
        assert len(stepdiv.load_estimator("fitted").groups_) == count


def test_an_output_never_replaces_what_is_being_read(tmp_path):
    stepdiv.save([], path := tmp_path / "t.safetensors")
    for command in (["fit", path], ["predict", path, "--classifier-file", path]):
        with pytest.raises(ValueError, match="would overwrite"):
            run(*command, "-o", path)
    assert stepdiv.load(path) == []


def test_no_output_replaces_an_input_or_a_part_of_a_run():
    run("score", *write(*sums(1)))
    stepdiv.save(solutions(60), "a.safetensors")
    run("fit", "a.safetensors", "-o", "fitted")
    Path("link.csv").symlink_to("run/manifest.json")
    shard = next(Path("run").glob("shard-*"))
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    own = {"predict": ("--classifier-file", "fitted"), "estimate": ("--model", "tiny")}
    for command in ("fit", "predict", "export", "report", "estimate"):
        for output in (
            "a.safetensors",
            "run/manifest.json",
            "link.csv",
            shard,
            "run/shard-9.safetensors",
        ):
            with pytest.raises(ValueError, match=r"would overwrite|part of the run"):
                run(command, "a.safetensors", *own.get(command, ()), "-o", output)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_grader_of_your_own_and_what_it_cannot_tell(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my_graders.py").write_text(
        "def odd(text, n):\n    return {0: None, 2: True}.get(n, False)"
    )
    command = ("score", *write(*sums(4)), "--grader")
    summary = run(*command, "my_graders:odd")
    assert [summary[name] for name in ("right", "wrong", "undecided")] == [1, 2, 1]
    with pytest.raises(ValueError, match="cannot load 'my_graders:even'"):
        run(*command, "my_graders:even")
