"""How each host ends a trace, and what it records of the request."""

import copy
import json
from pathlib import Path

import pytest
import tiny
import torch
import toy
from commands import run

import stepdiv

TOKENS = ["She", " starts", " with", " 12", " and", " then"]
ENTRIES = [{"token": token, "logprob": -0.1} for token in TOKENS]
GEMINI = {"chosenCandidates": [{"token": token, "logProbability": -0.1} for token in TOKENS]}
COLUMNS = {"tokens": TOKENS, "token_logprobs": [-0.1] * 6}
STREAMS = {
    "chat": (
        {"choices": [{"delta": {}, "logprobs": {"content": ENTRIES}}]},
        {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    ),
    "completions": (
        {"choices": [{"text": "", "logprobs": COLUMNS, "finish_reason": None}]},
        {"choices": [{"text": "", "finish_reason": "stop"}]},
    ),
    "responses": (
        {"type": "response.output_text.delta", "delta": "", "logprobs": ENTRIES},
        {"type": "response.completed", "response": {"status": "completed"}},
    ),
    "gemini": (
        {"candidates": [{"logprobsResult": GEMINI}]},
        {"candidates": [{"finishReason": "STOP"}]},
    ),
    "ollama": ({"done": False, "logprobs": ENTRIES}, {"done": True}),
    "llama.cpp": ({"stop": False, "completion_probabilities": ENTRIES}, {"stop": True}),
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def imported(*lines):
    Path("log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return run("import", "log.jsonl", "-o", "run", "--json"), stepdiv.load("run")


@pytest.mark.parametrize("server", STREAMS)
def test_a_stream_with_no_last_chunk_is_interrupted_and_unlabelled(server):
    first, last = STREAMS[server]
    summary, (broken, whole) = imported(
        {"chunks": [first], "answer": 12}, {"chunks": [first, last], "answer": 12}
    )
    assert (broken.finish_reason, broken.answer, broken.label) == ("interrupted", None, None)
    assert (whole.cut_off, whole.answer, whole.label) == (False, "12", True)
    assert (summary["cut_off"], summary["undecided"]) == (1, 0)


def test_a_cut_off_response_is_wrong_unless_it_states_its_answer():
    stated = {"tokens": ["The answer is 12.", " Next"], "logprobs": [-0.1, -0.1]}
    summary, traces = imported(
        *(line | {"answer": 12, "finish_reason": "length"} for line in (COLUMNS, stated))
    )
    assert [(trace.answer, trace.label) for trace in traces] == [(None, False), ("12", True)]
    assert (summary["cut_off"], summary["no_answer"]) == (2, 1)
    trace = toy.track(toy.encode("".join(TOKENS)))
    assert trace.cut_off and trace.answer is None
    trace.end("stop")
    assert trace.answer == "12"


def test_a_logs_problems_are_its_questions():
    def asking(image="a", **more):
        content = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": image}]
        return {"request": {"input": [{"role": "user", "content": content}], **more}}

    lines = [asking(), asking(), asking("b"), asking(instructions="Be brief.")]
    lines += [{"id": i, "question": "Why?"} for i in range(2)]
    _, traces = imported(*(line | {"response": COLUMNS} for line in lines))
    assert [trace.sample for trace in traces] == [0, 1, 0, 0, 0, 1]
    assert len({trace.group for trace in traces}) == 4


def test_two_questions_under_one_id_are_an_error():
    with pytest.raises(ValueError, match="has the id 'q', and so has an earlier line"):
        imported(*(COLUMNS | {"id": "q", "question": text} for text in ("Why?", "How?")))
    with pytest.raises(ValueError, match="have the id 'q' and different questions"):
        run("generate", "log.jsonl", "--model", "none", "-o", "run")


def test_a_request_gives_the_sampling_and_the_prompt():
    def settings(system="Be brief.", question="Why?", **options):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        request = {"messages": messages, **options}
        return stepdiv.from_completion(COLUMNS, request=request)[0].settings

    assert settings(temperature=0, top_p=0.9)["sampling"] == {"temperature": 0}
    assert settings(options={"temperature": 1.5, "top_k": -1})["sampling"] == {"temperature": 1.5}
    assert settings(question="How?") == settings() != settings("Be long.")
    assert settings("It is 2026-01-02.") == settings("It is 2026-03-04.")


def test_record_notes_the_sampling_the_prompt_and_the_adapter():
    peft = pytest.importorskip("peft")
    tokenizer = copy.deepcopy(toy.tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}<sep>{{ m.role }}\n{{ m.content }}<eos>{% endfor %}"
        "{% if add_generation_prompt %}<sep>assistant\n{% endif %}"
    )

    def settings(model, system="A", question="1?", **options):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        with stepdiv.record(model, tokenizer) as recording:
            ids = torch.tensor([tokenizer.encode(text)])
            model.generate(input_ids=ids, max_new_tokens=1, **options)
        return recording.traces[0].settings

    model = copy.deepcopy(tiny.model())
    usual = settings(model)
    assert usual["sampling"] == {"temperature": 0} and usual["adapter"] is None
    assert settings(model, question="2?") == usual
    assert settings(model, system="B")["prompt"] != usual["prompt"]
    assert settings(model, do_sample=True, temperature=1.5)["sampling"]["temperature"] == 1.5
    config = peft.LoraConfig(target_modules="all-linear")
    one, other = (peft.get_peft_model(copy.deepcopy(model), config) for _ in range(2))
    assert None is not settings(one)["adapter"] != settings(other)["adapter"]
    with one.disable_adapter():
        assert settings(one) == usual
