"""A reply's own text is the truth, whatever its tokens spell."""

import json
import math
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import chat_reply, entries

import stepdiv
from stepdiv import from_completion
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.reference import measures
from stepdiv.hosts.sparse_divergences import Distributions, between_rows

CALL = {"function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
LOST = "\ufffd"


def scored(tokens):
    return {"content": [{"token": token, "logprob": -0.1} for token in tokens]}


def choice(content, tokens, **message):
    message = {"content": content, **message}
    return {"message": message, "logprobs": scored(tokens), "finish_reason": "stop"}


def trace_of(content, tokens, **message):
    (trace,) = from_completion({"choices": [choice(content, tokens, **message)]})
    assert "".join(trace.tokens["text"]) == "".join(trace.steps["text"]) == trace.text
    return trace


def unknown(trace):
    return "".join(np.array(trace.tokens["text"], object)[np.isnan(trace.tokens["logprob"])])


@pytest.mark.parametrize(
    ("content", "tokens", "answer", "lacking"),
    [
        (" 14", [" 14", "\n", "Step", " 2", ":", " 30"], "14", ""),
        ("14", [" 14", "\n", "So", " 14", "0"], "14", ""),
        ("It is 14.", ["It", " is", " 14", ".\n\nQ", ":", " 3"], "14", ""),
        ("", ["Step", " 2"], None, ""),
        ("The total is 125", ["5"], "125", "The total is 12"),
        ("The total is 125", ["The", " total"], "125", " is 125"),
        ("It is -8", ["It", " is ", "8"], "-8", "-"),
        ("So 3 and 4 make 7", ["So", " 3", " 7"], "7", " and 4 make"),
        ("It is 12", ["It", "is", "12"], "12", ""),
        ("It is 12", ["\n\n", "It", " is", "<extra_0>", " 12", "\n"], "12", ""),
        ("Add 5.\nIt is 12", ["Add", "Ġ5", ".Ċ", "It", "Ġis", "Ġ12"], "12", ""),
        ("Add 5.\nIt is 12", ["▁Add", "▁5", ".", "<0x0A>", "It", "▁is", "▁12"], "12", ""),
        ("It is −7", ["It", "Ġis", "Ġâ", "ĪĴ", "7"], "-7", ""),
        ("It is −7", ["It", " is", " ", "", "", "7"], "-7", ""),
        ("It is −7", ["It", " is", f" {LOST}", LOST, "7", "<|im_end|>"], "-7", ""),
        ("√√ is 3", [LOST, LOST, "√", " is", " 3"], "3", ""),
        ("Ġ is 3", ["Ġ", " is", " 3"], "3", ""),
    ],
)
def test_the_text_is_the_content(content, tokens, answer, lacking):
    trace = trace_of(content, tokens)
    assert (trace.text, unknown(trace)) == (content, lacking)
    assert trace.answer == stepdiv.grade(content, None).answer
    assert stepdiv.same_answer(trace.answer, answer) if answer else trace.answer is None
    assert trace.n_steps == len(content.splitlines())


def test_a_garbled_character_keeps_its_tokens():
    trace = trace_of("2√3", ["2", LOST, LOST, "3"])
    assert (trace.text, trace.span(1, 2).logprob) == ("2√3", pytest.approx(-0.2))


@given(st.data(), st.lists(st.sampled_from([" a", " the", "1", "2", ".\n", " ", "é", "-"])))
def test_no_text_is_lost_or_made_up_and_a_gap_is_unknown(data, tokens):
    tokens = ["First", *tokens]
    kept = [tokens[0], *(token for token in tokens[1:] if data.draw(st.booleans()))]
    content = "".join(tokens)
    trace = trace_of(content, kept)
    assert trace.text == content
    assert len(unknown(trace).replace(" ", "")) >= len(content.replace(" ", "")) - len(
        "".join(kept)
    )


def test_tokens_of_another_text_are_refused():
    with pytest.raises(ValueError, match="its tokens spell"):
        trace_of("What is the sum of them?", ["Twelve", " is", " right"])


@pytest.mark.parametrize("message", [{}, {"reasoning_content": "Maybe √4.\n"}])
def test_thinking_stays_while_the_answer_is_aligned(message):
    root = [LOST, LOST] if message else ["√"]
    tokens = ["<think>", "Maybe", " ", *root, "4", ".\n", "</think>", "It", " is", "5", "\n", "Q"]
    trace = trace_of("It is 125", tokens, **message)
    assert "Maybe" in trace.text and trace.steps["thinking"].tolist() == [True, False]
    assert (trace.answer_text, unknown(trace)) == ("It is 125", " 12")


@pytest.mark.parametrize(("opening", "closing"), [(["[THINK]"], ["[/THINK]"]), ([], [])])
def test_a_gap_after_garbled_thinking_is_part_of_the_answer(opening, closing):
    tokens = [*opening, "So", " ", "", "", "4", ".", *closing, "8", " it", " is"]
    trace = trace_of("-8 it is", tokens, reasoning_content="So √4.")
    assert (trace.text, trace.answer_text, unknown(trace)) == ("So √4.-8 it is", "-8 it is", "-")


def test_thinking_with_no_tokens_is_kept_apart():
    trace = trace_of("It is 7", ["It", " is", " 7"], reasoning_content="It is 3 + 4.")
    assert (trace.text, trace.meta["unscored_thinking"]) == ("It is 7", "It is 3 + 4.")


def test_an_echo_whose_start_token_is_counted_and_not_listed():
    tokens = [" Sum", ":", " ", "1", "2", "5"]
    logprobs = {"tokens": tokens, "token_logprobs": [None, *[-1.0] * 5]}
    reply = {"choices": [{"text": " Sum: 125", "logprobs": logprobs, "finish_reason": "stop"}]}
    (trace,) = from_completion(reply | {"usage": {"prompt_tokens": 4, "completion_tokens": 3}})
    assert (trace.prompt, trace.text, trace.n_tokens) == (" Sum: ", "125", 3)


def of_entries(*content, **more):
    return from_completion({"choices": [{"logprobs": {"content": content}}], **more})[0]


def entry(logprob, **top):
    listed = [{"token": token, "logprob": value} for token, value in top.items()]
    return {"token": "a", "logprob": logprob, "top_logprobs": listed}


def test_a_drawn_token_that_its_list_leaves_out_is_among_the_top():
    tokens = of_entries(entry(-0.01, b=-5, c=-6)).tokens
    assert tokens["max_logprob"] == pytest.approx(-0.01)
    assert tokens["margin"] == pytest.approx(math.exp(-0.01) - math.exp(-5))


def test_numbers_that_cannot_be_true_are_unknown():
    sound = entry(-0.5, a=-0.5, b=-2)
    tokens = of_entries(sound, entry(0.0), entry(3.0), entry(-0.1, a=-0.1, b=-0.1), sound).tokens
    assert np.isnan(tokens["logprob"]).tolist() == [False, True, True, False, False]
    assert np.isnan(tokens["margin"]).tolist() == [False, True, True, True, False]
    assert of_entries(entry(0.0)).tokens["logprob"] == 0
    assert np.isnan(of_entries(entry(0.0), timings={"draft_n_accepted": 1}).tokens["logprob"])


def test_an_unscored_call_shows_and_is_never_judged():
    trace = trace_of("Sure.", ["Sure", "."], tool_calls=[CALL])
    assert trace.unscored_tool_calls == ["weather"]
    assert trace.fields()["arguments.city"].text == "Paris"
    assert math.isnan(trace.fields()["arguments.city"].logprob)
    sure = trace_of("a" * 200, ["a"] * 200)
    assert np.isnan(stepdiv.confidence([trace, stepdiv.join([trace, sure])])).all()
    with pytest.raises(ValueError, match=r"only a tool call \(weather\)"):
        trace_of(None, [], tool_calls=[CALL])


@pytest.mark.parametrize(
    ("content", "before", "after"),
    [
        (None, ["<tool_call>", '{"name": "weather", "arguments": '], ["}", "</tool_call>"]),
        (
            "<reasoning>Ask.\n</reasoning>",
            [
                *("<|channel|>", "analysis", "<|message|>", "Ask", ".\n", "<|end|>", "<|start|>"),
                *("assistant", "<|channel|>", "commentary to=functions.weather", "<|message|>"),
            ],
            ["<|call|>"],
        ),
    ],
)
def test_a_scored_call_has_its_fields(content, before, after):
    trace = trace_of(content, [*before, '{"city": "', "Paris", '"}', *after], tool_calls=[CALL])
    assert (unknown(trace), trace.unscored_tool_calls) == ("", [])
    assert [*trace.fields().values()][-1].logprob == pytest.approx(-0.1)
    assert trace.steps["thinking"].tolist() == ([True, False] if content else [False])


def test_a_classifier_does_not_judge_an_unknown_answer():
    def reply(number, tokens):
        return trace_of(f"So it is -{number}", ["So", " it", " is", *tokens, str(number)])

    traces = [reply(number, [" -"]) for number in range(40)]
    for number, trace in enumerate(traces):
        trace.label = bool(number % 2)
    classifier, both = stepdiv.CorrectnessClassifier().fit(traces), [traces[8], reply(8, [" "])]
    assert np.isnan(stepdiv.confidence(both, classifier)).tolist() == [False, True]
    assert np.isnan(stepdiv.confidence(both)).tolist() == [False, True]


@pytest.mark.parametrize(
    "first",
    [choice("", []), choice(None, [], tool_calls=[CALL]), choice("1", ["1"]) | {"error": "down"}],
)
def test_a_choice_with_no_trace_costs_only_itself(first):
    with pytest.warns(UserWarning, match="choice 0 has no trace"):
        (trace,) = from_completion({"choices": [first, choice("7", ["7"])]})
    assert (trace.text, trace.sample) == ("7", 1)


TOKENS = ["Add", " 3", ".\n", "So", " 7"]
TEXT, ENTRIES = "".join(TOKENS), entries(TOKENS)[0]
METADATA = {"logprobs": {"content": ENTRIES}, "finish_reason": "stop", "model_name": "m"}


def sglang(size, reason):
    def triple(x):
        return [x["logprob"], None, x["token"]]

    details = {
        "output_token_logprobs": [triple(x) for x in ENTRIES[:size]],
        "output_top_logprobs": [[*map(triple, x["top_logprobs"])] for x in ENTRIES[:size]],
    }
    details |= {"completion_tokens": size, "finish_reason": reason}
    return {"text": "".join(TOKENS[:size]), "meta_info": details}


def tgi(x):
    return {"text": x["token"], "logprob": x["logprob"], "special": False}


TGI = [{"token": tgi(x), "top_tokens": [*map(tgi, x["top_logprobs"])]} for x in ENTRIES]
GEMINI = {
    "content": {"parts": [{"text": TEXT}]},
    "finishReason": "STOP",
    "logprobsResult": {
        "chosenCandidates": [x | {"logProbability": x["logprob"]} for x in ENTRIES],
        "topCandidates": [
            {"candidates": [y | {"logProbability": y["logprob"]} for y in x["top_logprobs"]]}
            for x in ENTRIES
        ],
    },
}
SHAPES = {
    "parts": chat_reply(TOKENS, content=[{"type": "text", "text": x} for x in TOKENS]),
    "LangChain's message": SimpleNamespace(content=TEXT, response_metadata=METADATA),
    "LangChain's dict": {"type": "ai", "data": {"content": TEXT, "response_metadata": METADATA}},
    "LangChain's metadata": METADATA,
    "SGLang": sglang(5, {"type": "stop"}),
    "SGLang's stream": [sglang(2, None), sglang(5, {"type": "stop"})],
    "TGI": {
        "generated_text": TEXT,
        "details": {"finish_reason": "eos_token"}
        | {"tokens": [x["token"] for x in TGI], "top_tokens": [x["top_tokens"] for x in TGI]},
    },
    "TGI's stream": [
        *(x | {"generated_text": None} for x in TGI[:-1]),
        TGI[-1] | {"generated_text": TEXT, "details": {"finish_reason": "eos_token"}},
    ],
    "Gemini's empty chunks": [
        {"candidates": None},
        {"candidates": [GEMINI]},
        {"usageMetadata": {}},
    ],
    "JSON with a byte order mark": json.dumps(chat_reply(TOKENS), indent=1).encode("utf-8-sig"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_further_shapes_give_the_same(shape):
    (trace,), (expected,) = from_completion(SHAPES[shape]), from_completion(chat_reply(TOKENS))
    for name in ("text", "finish_reason", "tokens", "steps", "csd", "sfc"):
        np.testing.assert_equal(getattr(trace, name), getattr(expected, name))


def test_sparse_divergences_are_the_dense_ones():
    random = np.random.default_rng(0)
    step = np.arange(12) // 2
    names, masses = random.integers(9, size=(12, 3), dtype=np.int32), random.random((12, 3))
    masses[step == 2] = 0
    dense = np.zeros((6, 9))
    np.add.at(dense, (step[:, None], names), masses)
    logs = [np.log((row / row.sum()).clip(2.0**-126)) if row.any() else None for row in dense]
    for partners in (np.arange(1, 6), np.full(5, 5)):
        result = between_rows(Distributions.summed(step, names, masses, (6, 9)), partners)
        expected = [measures(logs[i], logs[j]) for i, j in enumerate(partners)]
        np.testing.assert_allclose(
            np.transpose([result[x] for x in MEASURES]), expected, 1e-6, 1e-6
        )


def test_memory_is_in_proportion_to_the_tokens():
    def peak(size):
        tops = [{"a\n": -1.0, f"b{i}": -2.0} for i in range(size)]
        tracemalloc.start()
        from_completion({"tokens": ["a\n"] * size, "logprobs": [-1] * size, "top_logprobs": tops})
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4000) < 15 * peak(400)


def test_fields_of_long_and_looping_json():
    number, long = "1" * 4400, json.dumps({"a": "x" * 300, "b": [1.5e-7, True] * 200})
    huge, looping = f'{{"answer": {number}}}', f'{{"k": x}} {long} {{"k": 1}}'
    assert trace_of(huge, [huge]).fields()["answer"].text == number
    assert len(trace_of(looping, [looping]).fields()) == 402
