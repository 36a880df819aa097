import json

import numpy as np
import openai
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy
from servers import chat_reply, entries

import stepdiv
from stepdiv import from_completion
from stepdiv.hosts import as_json

TOKENS = ["Add", " 3", ".\n", "So", " it", " is", " 7"]
ENTRIES, LOGS = entries(TOKENS, seed=1)
TEXT, CHAT = "".join(TOKENS), chat_reply(TOKENS, seed=1)
COLUMNS = {
    "tokens": TOKENS,
    "token_logprobs": [x["logprob"] for x in ENTRIES],
    "top_logprobs": [{x["token"]: x["logprob"] for x in each["top_logprobs"]} for each in ENTRIES],
}
CHUNKS = [
    *(
        {"choices": [{"index": 0, "delta": {"content": x["token"]}, "logprobs": {"content": [x]}}]}
        for x in ENTRIES
    ),
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 2}},
]
ECHOED = {
    name: [first, second, *COLUMNS[name]]
    for name, first, second in (
        ("tokens", "Su", "m?"),
        ("token_logprobs", None, -1.0),
        ("top_logprobs", None, {"m?": -1.0}),
    )
}


def gemini(result, chosen, top, logprob, reason):
    def candidate(x):
        return {"token": x["token"], logprob: x["logprob"]}

    tops = [{"candidates": [*map(candidate, x["top_logprobs"])]} for x in ENTRIES]
    found = {result: {chosen: [*map(candidate, ENTRIES)], top: tops}, reason: "STOP"}
    return {"candidates": [found | {"content": {"parts": [{"text": TEXT}]}}]}


SHAPES = {
    "the SDK's object": openai.types.chat.ChatCompletion.construct(**CHAT),
    "JSON": json.dumps(CHAT, indent=1),
    "a stream": CHUNKS,
    "server-sent events": "".join(f"data: {json.dumps(x)}\n\n" for x in CHUNKS)
    + "data: [DONE]\n\n",
    "completions": {"choices": [{"text": TEXT, "logprobs": COLUMNS, "finish_reason": "stop"}]},
    "echo": {
        "choices": [{"text": f"Sum?{TEXT}", "logprobs": ECHOED, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 2},
    },
    "batch": {"custom_id": "a", "response": {"status_code": 200, "body": CHAT}, "error": None},
    "Responses": {
        "status": "completed",
        "output": [
            {"type": "reasoning", "content": [{"text": "Hm"}]},
            {"type": "message", "content": [{"text": TEXT, "logprobs": ENTRIES}]},
        ],
    },
    "a stream of Responses": [
        {"type": "response.created", "response": {"status": "in_progress", "output": []}},
        *(
            {"type": "response.output_text.delta", "delta": x["token"], "logprobs": [x]}
            for x in ENTRIES
        ),
        {"type": "response.completed", "response": {"status": "completed", "output": []}},
    ],
    "llama.cpp": {
        "content": TEXT,
        "tokens": [],
        "stop": True,
        "stop_type": "eos",
        "completion_probabilities": ENTRIES,
    },
    "Ollama": {
        "message": {"content": TEXT},
        "done": True,
        "done_reason": "stop",
        "logprobs": ENTRIES,
    },
    "a stream of Ollama's": [
        *({"response": x["token"], "done": False, "logprobs": [x]} for x in ENTRIES),
        {"response": "", "done": True, "done_reason": "stop"},
    ],
    "Gemini": gemini(
        "logprobsResult", "chosenCandidates", "topCandidates", "logProbability", "finishReason"
    ),
    "Gemini's SDK": gemini(
        "logprobs_result", "chosen_candidates", "top_candidates", "log_probability", "finish_reason"
    ),
}


def plain(tokens, logprobs=None, **options):
    return from_completion(
        {"tokens": tokens, "logprobs": logprobs or [-0.5] * len(tokens)}, **options
    )[0]


def test_the_numbers_are_those_of_the_whole_distribution():
    (trace,), p = from_completion(CHAT, token_classes=["numbers"]), LOGS.exp()
    top, at = (x.numpy() for x in p.topk(3))
    with_rest = np.column_stack([top, 1 - top.sum(1)])
    expected = {
        "logprob": [x["logprob"] for x in ENTRIES],
        "max_logprob": np.log(top[:, 0]),
        "margin": top[:, 0] - top[:, 1],
        "top_k_confidence": -np.log(top).mean(1),
        "top_k_mass": top.sum(1),
        "top_k_entropy": entropy(with_rest, axis=1),
    }
    assert {*trace.tokens} == {*expected, "text", "step", "included", "offset", "numbers/weight"}
    for name, values in expected.items():
        np.testing.assert_allclose(trace.tokens[name], values, atol=1e-6)
        np.testing.assert_allclose(
            trace.steps[name], [np.mean(values[:3]), np.mean(values[3:])], atol=1e-6
        )
        np.testing.assert_allclose(
            trace.steps[f"numbers/{name}"], np.take(values, [1, 6]), atol=1e-6
        )
    assert (trace.tokens["top_k_entropy"] < entropy(p, axis=1)).all()
    named = np.zeros((len(p), p.shape[1] + 1))
    np.put_along_axis(named, at, top, 1)
    named[:, -1] = with_rest[:, -1]
    js = jensenshannon(named[:3].mean(0), named[3:].mean(0)) ** 2
    np.testing.assert_allclose([trace.csd["top_k/js"], trace.sfc["top_k/js"]], js, atol=1e-5)
    assert all("top_k/" in name for name in (*trace.csd, *trace.sfc))
    assert (trace.answer, trace.settings["source"], trace.settings["top_k"]) == ("7", "logprobs", 3)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same(shape):
    (found,), (expected,) = from_completion(SHAPES[shape]), from_completion(CHAT)
    for name in ("text", "finish_reason", "tokens", "steps", "csd", "sfc"):
        np.testing.assert_equal(getattr(found, name), getattr(expected, name))


def test_the_choices_of_a_stream_are_kept_apart():
    other = [{"choices": [x | {"index": 1} for x in each["choices"]]} for each in CHUNKS[:2]]
    first, second = from_completion(iter([other[0], *CHUNKS[:3], other[1], *CHUNKS[3:]]))
    assert (first.text, second.text, second.sample) == (TEXT, "Add 3", 1)


def test_the_drawn_token_as_an_extra_entry_is_no_part_of_the_top():
    extra = [
        x | {"top_logprobs": [*{y["token"]: y for y in (x, *x["top_logprobs"])}.values()]}
        for x in ENTRIES
    ]
    assert {len(x["top_logprobs"]) for x in extra} == {3, 4}
    (found,) = from_completion({"choices": [{"logprobs": {"content": extra}}]})
    np.testing.assert_equal(found.tokens, from_completion(CHAT)[0].tokens)


def test_where_vllm_cuts_off_the_kth_entry_nothing_is_made_up():
    def first(x):
        return [x, *(y for y in x["top_logprobs"] if y["token"] != x["token"])][:3]

    content = [x | {"top_logprobs": first(x)} for x in ENTRIES]
    (found,) = from_completion(
        {"choices": [{"logprobs": {"content": content}, "stop_reason": None}]}
    )
    (expected,), known = from_completion(CHAT), ~np.isnan(found.tokens["top_k_mass"])
    np.testing.assert_equal(found.tokens["margin"], expected.tokens["margin"])
    for name in ("top_k_mass", "top_k_confidence"):
        np.testing.assert_equal(found.tokens[name], np.where(known, expected.tokens[name], np.nan))
    assert 0 < known.sum() < len(known)


def test_a_stand_in_is_unknown_and_breaks_nothing():
    trace = plain(["a", "b", "c"], [-1.0, -9999.0, -3.0])
    assert np.isnan(trace.tokens["logprob"][1]) and not trace.broken
    assert trace.steps["logprob"].tolist() == [-2] == [stepdiv.to_pandas([trace])["logprob"][0]]
    assert {*trace.tokens} == {"logprob", "text", "step", "included", "offset"} and not trace.csd


def test_text_comes_from_bytes_and_special_tokens_have_none():
    (trace,) = from_completion(chat_reply(["é", b"\xf0\x9f", b"\x99\x82", "\n", "b", "<|im_end|>"]))
    assert trace.steps["text"] == ["é🙂\n", "b"]
    assert trace.span(1, 2).n_tokens == 2
    assert plain([r"bytes:\xe2\x80", r"bytes:\x9c", "a"]).text == "“a"


@given(
    st.lists(
        st.sampled_from([*toy.WORDS, *"a.\n ;-1", "<think>", "</think>"]), min_size=1, max_size=20
    ),
    st.sampled_from(["line", "paragraph", "sentence", 3, [";"]]),
)
def test_steps_are_the_trackers(pieces, rule):
    found, expected = plain(pieces, steps=rule), toy.track(toy.encode(*pieces), steps=rule)
    assert found.steps["text"] == expected.steps["text"]
    assert found.answer_text == expected.answer_text


@pytest.mark.parametrize(
    ("before", "between"),
    [
        (["<think>", "\n"], ["</think>", "\n\n"]),
        (["<", "think", ">\n"], ["</", "think", ">\n\n"]),
        ([], ["</think>"]),
        ([], []),
        (["[THINK]"], ["[/THINK]"]),
        (
            ["<|channel|>", "analysis", "<|message|>"],
            ["<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"],
        ),
    ],
)
def test_tokens_cover_thinking_that_the_content_lacks(before, between):
    thought, answer = ["Maybe", " \\boxed{", "29", "}.\n"], ["It", " is", " 31"]
    message = {"reasoning": "".join(thought), "content": "".join(answer)}
    (whole,) = from_completion(chat_reply([*before, *thought, *between, *answer], **message))
    assert (whole.steps["thinking"].tolist(), whole.answer) == ([True, False], "31")
    (cut,) = from_completion(
        chat_reply([*before, *thought], finish_reason="length", **message | {"content": None})
    )
    assert cut.steps["thinking"].all() and cut.answer is stepdiv.vote([cut]).answer is None


def test_a_prompt_can_open_the_thinking():
    assert plain(["So", " 31"], prompt="Sum?\n<think>\n").answer is None
    assert (
        plain(["So", " 31"], prompt=[{"role": "user", "content": "Use <think> tags."}]).answer
        == "31"
    )


def test_an_exact_trace_travels_whole():
    trace = toy.track(toy.encode("a\n7"))
    (found,) = from_completion(json.dumps({"choices": [{"stepdiv": as_json(trace)}]}))
    toy.assert_same(found, trace)
    with pytest.raises(ValueError, match="start it with --steps"):
        from_completion({"choices": [{"stepdiv": as_json(trace)}]}, steps="sentence")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"choices": [{"message": {"content": "a"}, "logprobs": None}]}, "logprobs=True"),
        ({"output": [{"content": [{"text": "a"}]}]}, "include="),
        ({"candidates": [{"content": {"parts": [{"text": "a"}]}}]}, "response_logprobs"),
        ({"content": "a", "stop": True}, "n_probs"),
        ({"tokens": ["a", "b"], "logprobs": [-1]}, "2 tokens, 1 log"),
        ({"tokens": ["a"], "logprobs": [0.7]}, "may be probabilities"),
        ({"tokens": [5], "logprobs": [-1]}, "must be text"),
        ({"error": {"code": "timeout"}, "response": None}, r"failed \(timeout\)"),
        ({"choices": [{"text": "Sum?", "logprobs": ECHOED}]}, "pass prompt="),
        ([CHAT, CHAT], "several replies"),
        ({"text": "a"}, "not a server's reply"),
    ],
)
def test_a_reply_that_cannot_be_used_says_why(reply, message):
    with pytest.raises(ValueError, match=message):
        from_completion(reply)
