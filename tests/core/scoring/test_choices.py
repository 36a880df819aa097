import copy

import numpy as np
import pytest
import real
import tiny
import torch

from stepdiv.estimators import LocalModel, Missing
from stepdiv.estimators.models.case import user
from stepdiv.estimators.models.language_model import Prompt

STORY = "A long shared beginning, as the steps of one response have. "
QUESTIONS = [STORY + "One?", STORY + "One? Two?", STORY + "Three?", "Another.", STORY * 2]


def likelihood(model, tokenizer, text, choice):
    """Of the tokens of text + choice, in a pass of their own."""
    if model.config.is_encoder_decoder:
        ids = [0, *tokenizer.encode(choice)]
        inputs = {"input_ids": tokenizer.encode(text), "decoder_input_ids": ids}
    else:
        inputs = {"input_ids": (ids := tokenizer.encode(text + choice))}
    with torch.no_grad():
        output = model(
            **{name: torch.tensor([x], device=model.device) for name, x in inputs.items()}
        )
    return output.logits[0, :-1].double().log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum().item()


def expected(local, question, choices):
    given = copy.deepcopy(local.model).double(), local.tokenizer, f"u>{question}<eos>a>"
    logs = np.array([[likelihood(*given, gap + c) for gap in ("", " ")] for c in choices])
    p = np.exp(logs - logs.max()).sum(1)
    return p / p.sum()


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 8, "final_logit_softcapping": 2.0}),
        ("t5", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    ],
)
def test_choices_of_several_tokens_match_float64(kind, more):
    local, choices = tiny.local(kind, **more), ["ab", "ac", "é"]
    found = local.choose(QUESTIONS, choices)
    np.testing.assert_allclose(found, [expected(local, q, choices) for q in QUESTIONS], atol=1e-5)


def test_a_choice_is_not_credited_with_a_longer_one():
    local = tiny.local()
    one, ten, two = expected(local, "How many?", ["1", "10", "2"])
    (found,) = local.choose(["How many?"], ["1", " 10", "2"])
    np.testing.assert_allclose(found, np.array([one - ten, ten, two]) / (one + two), atol=1e-6)


def test_what_questions_share_is_read_once_in_one_batch():
    local, shapes = tiny.local(), []
    local.model.get_input_embeddings().register_forward_hook(lambda m, x, y: shapes.append(y.shape))
    local.choose(
        [f"{text * 3}Step {i}?" for text in (STORY, STORY[::-1]) for i in range(5)], ["A", "B"]
    )
    ((rows, length, _),) = shapes
    assert rows == 2
    assert length < 1.5 * len(STORY * 3)


def test_a_real_model_with_the_space_on_either_side():
    model, tokenizer = real.load()
    local, messages = LocalModel(model, tokenizer), [user("What is the capital of France?")]
    cue, choices = "The capital of France is", ["Paris", "Ouagadougou", "Lyon"]
    bare, spaced = local.choose([Prompt(messages, cue), Prompt(messages, cue + " ")], choices)
    assert bare == spaced
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + cue
    paris, lyon = (
        np.logaddexp(*(likelihood(model, tokenizer, text, gap + city) for gap in ("", " ")))
        for city in ("Paris", "Lyon")
    )
    assert np.log(bare[0] / bare[2]) == pytest.approx(paris - lyon, abs=1e-3)
    assert bare[0] > 0.99
    assert 0 < bare[1] < 1e-4


def test_what_cannot_be_read_is_missing_and_costs_no_other():
    local = tiny.local(max_position_embeddings=64)
    short, long = local.choose(["Hi", STORY * 2], ["A", "B"])
    assert sum(short) == pytest.approx(1)
    assert "context" in long.reason
    assert "context" in local.write([STORY * 2], 4)[0].reason
    local.model.lm_head.weight.data[5] = torch.nan
    assert local.choose(["Hi"], ["A", "B"]) == [Missing("the model's logits are not finite")]


@pytest.mark.parametrize("choices", ["AB", ["A"], ["A", " A"], ["A", ""]])
def test_bad_choices(choices):
    with pytest.raises(ValueError, match="two or more different"):
        tiny.local().choose(["Hi"], choices)
