"""
Runs the manual's examples, page by page, and checks what they make.

Those marked `py` need a server or a larger model, and run in the slow tests. The first of vllm.md
needs vLLM, and tests/hosts/test_vllm_engine.py runs it.
"""

import functools
import json
import re
import runpy
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import example_server
import numpy as np
import pandas
import pytest
import real
import tiny
import torch
import toy
import typer
from commands import run
from servers import stand_in
from sklearn.metrics import roc_auc_score
from solutions import labels, logged, solutions
from transformers import AutoModelForCausalLM

import stepdiv
from stepdiv.cli import terminal
from stepdiv.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S) for page in PAGES}
SERVER = "http://localhost:8000/v1"


def blocks_of(page, *kinds):
    return [(kind, block) for kind, block in BLOCKS[page] if kind in kinds]


def examples_of(page, whole):
    blocks = blocks_of(page, "python", "py") if whole else blocks_of(page, "python")
    return blocks[1:] if page == "vllm.md" else blocks


def commands_in(block):
    """The arguments of each `stepdiv` command."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [words[words.index("stepdiv") + 1 :] for words in lines if "stepdiv" in words[:-1]]


def labelled_trace(line):
    (trace,) = stepdiv.from_completion(line)
    return replace(trace, group=line["id"], label=trace.answer == str(line["answer"]))


def close(found, expected):
    """A model's own float32 rounding differs between a pass with a cache and one without."""
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-3, atol=1e-3)


def entropy_of(logits):
    return torch.distributions.Categorical(logits=logits.double()).entropy()


def check_trace(trace, model):
    """Its numbers are those of a plain forward pass over its prompt and its tokens."""
    ids, start = torch.tensor([*trace.prompt_ids, *trace.token_ids]), len(trace.prompt_ids)
    with torch.no_grad():
        logits = model(ids[None, :-1]).logits[0, start - 1 :].double()
    entropy = entropy_of(logits)
    close(trace.tokens["entropy"], entropy)
    close(trace.tokens["logprob"], logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0])
    steps = entropy.split(trace.steps["length"].tolist())
    close(trace.steps["entropy"], torch.stack([step.mean() for step in steps]))
    assert "".join(trace.steps["text"]) == trace.text


def check_classifier(classifier, traces):
    assert roc_auc_score(labels(traces), classifier.predict_proba(traces)[:, 1]) > 0.85


def check_reply(trace):
    if len(trace.prompt_ids):
        check_trace(trace, real.load()[0])
    else:
        np.testing.assert_allclose(trace.tokens["logprob"], example_server.LOGPROBS, rtol=1e-6)


def checks_of(value, names):
    """A check for each trace of a model or of the server, and each classifier, in a variable."""
    value = value if isinstance(value, type) else getattr(value, "traces", value)
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, stepdiv.Trace) and each.text == example_server.TEXT:
            yield each, functools.partial(check_reply, each)
        elif isinstance(each, stepdiv.Trace) and len(each.prompt_ids):
            yield each, functools.partial(check_trace, each, names["model"])
        elif hasattr(each, "predict_proba") and not isinstance(each, type):
            yield each, functools.partial(check_classifier, each, names["traces"][-40:])


def check_definitions(page, printed):
    close(page.stats.entropy, entropy_of(page.logits / 0.7))
    assert "torch.Size([4, 9])" in printed and "torch.Size([10, 10])" in printed


def check_report(page, printed):
    entropies = [trace.tokens["entropy"].mean() for trace in page.traces]
    assert np.argsort(page.confidence.values).tolist() == np.argsort(entropies)[::-1].tolist()
    assert "<svg" in Path("roc.svg").read_text()
    assert "mean entropy" in Path("report.html").read_text("utf-8")


def check_semantic_entropy(page):
    texts = ["The sky looks blue.", "Blue is the colour of the sky.", "The sky looks green."]
    samples = [stepdiv.from_completion({"tokens": [x], "logprobs": [-1]})[0] for x in texts]
    shares = stepdiv.vote(samples, same=page.same).shares
    assert [*shares.values()] == pytest.approx([2 / 3, 1 / 3])


# For results that are neither traces nor classifiers: of a page, and of its example marked `py`.
CHECKS = {"definitions.md": check_definitions, "report.md": check_report}
SLOW_CHECKS = {"no-labels.md": check_semantic_entropy}


@pytest.fixture
def url(monkeypatch):
    """An example that names no address gets the server on loopback too."""
    with example_server.serving() as (address, _):
        monkeypatch.setenv("OPENAI_BASE_URL", address)
        monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-this-test")
        yield address


@pytest.mark.parametrize(
    ("page", "whole"),
    [
        pytest.param(page, whole, marks=[pytest.mark.slow] * whole)
        for whole in (False, True)
        for page in BLOCKS
        if examples_of(page, whole) and page != "README.md"
    ],
)
def test_examples_give_the_right_results(
    page, whole, url, tmp_path, monkeypatch, capsys, few_draws
):
    options = {"dtype": torch.float32}
    if not whole:  # a model's first layers take the same calls
        options["num_hidden_layers"] = 2
    load = functools.partial(AutoModelForCausalLM.from_pretrained, **options)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    monkeypatch.chdir(tmp_path)
    stepdiv.save(solutions(240), "run")
    stepdiv.save(map(labelled_trace, logged(100, 4)), "samples")
    torch.manual_seed(0)
    names, checked = {}, {}
    for kind, block in examples_of(page, whole):
        assert "://" not in block.replace(SERVER, ""), f"an example's server must be {SERVER}"
        exec(block.replace(SERVER, url), names)
        before = len(checked)
        for value in list(names.values()):
            for result, check in checks_of(value, names):
                if id(result) not in checked:
                    checked[id(result)] = result
                    check()
        if kind == "py" and page in SLOW_CHECKS:
            SLOW_CHECKS[page](SimpleNamespace(**names))
        elif kind == "py":
            assert len(checked) > before or "assert" in block, f"nothing checks {block}"
    printed = capsys.readouterr().out
    if page in CHECKS:
        CHECKS[page](SimpleNamespace(**names), printed)
    asserts = any("assert" in block for _, block in examples_of(page, whole))
    assert checked or asserts or page in CHECKS, "nothing checks this page's results"


@pytest.mark.parametrize("page", BLOCKS)
def test_commands_and_their_options_exist(page):
    for _, block in blocks_of(page, "sh"):
        for words in commands_in(block):
            command = typer.main.get_command(app)
            while hasattr(command, "commands") and not words[0].startswith("-"):
                command = command.commands[words.pop(0)]
            command.make_context("stepdiv", words)


NUMBER = r"\d+(?:\.\d+)?"


def assert_shown(shown, printed):
    """Each line is among the printed ones, in order, with the same numbers but for rounding."""

    def parts(line):
        numbers = [float(x) for x in re.findall(NUMBER, line)]
        return re.sub(NUMBER, "#", line).split(), pytest.approx(numbers, rel=0.01, abs=0.011)

    lines = ((words, x.expected) for words, x in map(parts, printed.splitlines()))
    for line in shown.splitlines():
        assert line.strip() in ("", "…") or parts(line) in lines, f"{line}\nis not in\n{printed}"


def test_output_that_was_not_printed_would_be_noticed():
    assert_shown("a 0.50\n…\nc", "a  0.501\nb\nc")
    for shown in ("a 0.55", "c\na 0.50", "d"):
        with pytest.raises(AssertionError):
            assert_shown(shown, "a 0.50\nb\nc")


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_readme_works_in_an_empty_folder(whole, tmp_path, monkeypatch, capsys):
    """Comparing takes a second model and the demo takes minutes, so those are slow."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal.out, "_width", 100)
    names, printed = {}, ""
    for kind, block in BLOCKS["README.md"]:
        if "stepdiv compare" in block and not whole:
            break
        if kind == "text":
            assert_shown(block, printed)
        elif kind == "sh":
            printed = "".join(run(*words) for words in commands_in(block))
        else:
            exec(block, names)
            printed = capsys.readouterr().out
    check_trace(stepdiv.load("rolls.safetensors")[-1], names["model"])
    assert "17 rolls" in Path("report.html").read_text("utf-8")
    if whole:
        assert "SmolLM2-135M-Instruct" in Path("compared.html").read_text("utf-8")
        assert len(pandas.read_csv("review.csv")) == 5


def test_a_wrong_number_would_be_noticed():
    (trace,) = stepdiv.score(model := tiny.model(), toy.tokenizer(), ["1+1"], ["a\nb"])
    check_trace(trace, model)
    trace.steps["entropy"] = trace.steps["entropy"] * 1.01
    with pytest.raises(AssertionError):
        check_trace(trace, model)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_reference_is_current():
    made = runpy.run_path(ROOT / "docs" / "make_api.py")["page"]()
    assert made == (ROOT / "docs" / "api.md").read_text("utf-8"), "run: python docs/make_api.py"
    assert all(
        f"### {name}\n" in made for name in stepdiv.__all__ if callable(getattr(stepdiv, name))
    )


def test_the_commands_from_a_log_to_fewer_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines, later = logged(150, 4), iter(logged(1, 200, seed=5))
    Path("log.jsonl").write_text("\n".join(json.dumps(line | {"answer": None}) for line in lines))
    Path("new.csv").write_text("\n".join(["question", *(f"{i}?" for i in range(15))]))

    def right(table):
        return table["answer"] == table["group"].str[1:].astype(int) + 10

    def answer(body):
        line = next(later)
        content = [
            {"token": x, "logprob": y}
            for x, y in zip(line["tokens"], line["logprobs"], strict=True)
        ]
        return 200, {"choices": [{"logprobs": {"content": content}, "finish_reason": "stop"}]}

    blocks = "".join(block for _, block in blocks_of("no-labels.md", "sh"))
    with stand_in(answer) as (url, _):
        for line in blocks.replace("\\\n", "").replace(SERVER, url).splitlines():
            if line.startswith("# Fill in"):
                table = pandas.read_csv("sample.csv")
                table.assign(verdict=right(table)).to_csv("sample.csv")
            else:
                run(*shlex.split(line)[1:])
    for name in ("review.csv", "better.csv"):
        table = pandas.read_csv(name)
        assert len(table) == 30 and right(table).mean() < 0.2
    table = pandas.read_csv("probabilities.csv")
    assert stepdiv.metrics.ece(right(table), table["probability"]) < 0.1
    samples = Counter(trace.group for trace in stepdiv.load("new-run"))
    assert len(samples) == 15 and 15 < samples.total() < 60
