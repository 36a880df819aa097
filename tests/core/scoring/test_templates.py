"""Every chat template that TRL ships, on a tokenizer whose special tokens are the template's."""

import families
import numpy as np
import pytest
from families import TEMPLATES

import stepdiv
from stepdiv.core.scoring import render_chat, tokenize
from stepdiv.core.tracking.thinking import left_open, markers_of
from stepdiv.core.tracking.vocabulary import vocabulary_of
from stepdiv.estimators import LocalModel
from stepdiv.estimators.models.language_model import Prompt


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def own_words(tokenizer, messages):
    """The chosen text of each turn."""
    text = tokenize(tokenizer, messages[:1], messages[1:], {})
    turns = np.split(np.arange(len(text.response)), text.turns)
    return [tokenizer.decode([text.response[i] for i in at if text.chosen[i]]) for at in turns]


def test_the_templates_are_there():
    assert len(TEMPLATES) >= 100


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template(name):
    tokenizer = families.of_template(name)
    # The assistant says what the user and the templates say too.
    messages = chat("Say a.", "a", "Now 7, assistant.", "assistant", "Is it 7?", "It is 7.\nYes.")
    assert [x.strip() for x in own_words(tokenizer, messages)] == [
        "a",
        "assistant",
        "It is 7.\nYes.",
    ]

    thought = chat(
        "Sum?", "<think>\nQuail\n</think>\n\nTen.", "Sure?", "<think>\nZebra\n</think>\n\nYes."
    )
    first, second = own_words(tokenizer, thought)
    assert "Quail" in first and first.endswith("Ten.") and "Sure" not in first + second
    assert "Zebra" in second and second.endswith("Yes.")

    judge = LocalModel(families.model(), tokenizer)
    asked = judge._encode(Prompt(messages[:1], cue="Answer:"), may_think=False)
    assert not left_open(asked.ids, vocabulary_of(tokenizer), markers_of(tokenizer))
    assert "Say a." in asked.text and asked.text.endswith("Answer:")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gptoss"])
def test_a_judge_is_asked_outside_the_thinking(name):
    tokenizer = families.of_template(name)
    judge = LocalModel(families.model(), tokenizer)
    end = {"gptoss": "<|channel|>final<|message|>"}.get(name, "</think>\n\n")
    (p,) = judge.choose(["Right?"], ["A", "B"])
    prompt = render_chat(tokenizer, chat("Right?"), {}) + end
    traces = stepdiv.score(families.model(), tokenizer, [prompt] * 4, ["A", " A", "B", " B"])
    a, b = np.exp([t.tokens["logprob"].sum() for t in traces]).reshape(2, 2).sum(1)
    assert p[0] == pytest.approx(a / (a + b), abs=1e-4)


def test_each_turn_is_scored_as_it_was_written_where_the_template_drops_thinking():
    tokenizer, model = families.of_template("qwen3"), families.model()
    messages = chat("Sum?", "<think>\nHm\n</think>\n\n9", "Not 4?", "<think>\nAh\n</think>\n\nNo")
    options = {"answer_probe": True, "hidden_states": True}
    (whole,) = stepdiv.score(model, tokenizer, [messages[:1]], [messages[1:]], **options)
    prompts, replies = [messages[:1], messages[:3]], [m["content"] for m in messages[1::2]]
    turns = stepdiv.score(model, tokenizer, prompts, replies, **options)
    own = whole.tokens["logprob"][whole.tokens["included"]]
    np.testing.assert_allclose(own, stepdiv.join(turns).tokens["logprob"], atol=1e-5)
    np.testing.assert_allclose(
        whole.steps["answer/entropy"][2:], turns[1].steps["answer/entropy"], atol=1e-4
    )
    assert whole.steps["thinking"].tolist() == [True, False, True, False]
    assert (whole.steps["turn"].tolist(), whole.answer) == ([0, 0, 1, 1], None)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss"])
def test_tool_calls_count_and_their_results_do_not(name):
    call = {"type": "function", "function": {"name": "add", "arguments": {"terms": "quail"}}}
    messages = [
        *chat("Sum?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "zebra"},
        {"role": "assistant", "content": "Ten."},
    ]
    first, second = own_words(families.of_template(name), messages)
    assert "quail" in first and "zebra" not in first and second == "Ten."
