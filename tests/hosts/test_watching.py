"""`watch`: with OpenAI's own clients on a loopback server, and on streams of every shape."""

import asyncio
import dataclasses
import itertools
import json
import threading

import numpy as np
import openai
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from servers import entries, stand_in
from stepping import assert_steps

from stepdiv import STOP, from_completion, watch
from stepdiv.hosts import ServerFailure, as_json, streamed_steps

TOKENS = ["Add", " 3", ".\n", "So", " 7", ".\n", "$$", "\n", "It", " is", " 7", "\n", "$$"]
LOST = "\ufffd"


def chunk(delta, scored=(), index=0, reason=None, **more):
    choice = {"index": index, "delta": delta, "logprobs": {"content": [*scored]}}
    return {"id": "a", "model": "m", "choices": [choice | {"finish_reason": reason} | more]}


def chat(tokens=TOKENS, index=0):
    own = [chunk({"content": x["token"]}, [x], index) for x in entries(tokens, seed=index)[0]]
    return [*own, chunk({}, index=index, reason="stop")]


def completions():
    def choice(x):
        top = {each["token"]: each["logprob"] for each in x["top_logprobs"]}
        columns = {"tokens": [x["token"]], "token_logprobs": [x["logprob"]], "top_logprobs": [top]}
        return {"text": x["token"], "logprobs": columns, "finish_reason": None}

    choices = [*map(choice, entries(TOKENS)[0]), {"text": "", "finish_reason": "stop"}]
    return [{"choices": [each]} for each in choices]


def responses():
    scored = entries(TOKENS)[0]
    message = {"type": "message", "content": [{"text": "".join(TOKENS), "logprobs": scored}]}
    return [
        *(
            {"type": "response.output_text.delta", "delta": x["token"], "logprobs": [x]}
            for x in scored
        ),
        {"type": "response.completed", "response": {"status": "completed", "output": [message]}},
    ]


def ask(client, api="chat"):
    if api == "chat":
        return client.chat.completions.create(model="m", messages=[], stream=True)
    if api == "completions":
        return client.completions.create(model="m", prompt="Sum?", stream=True)
    return client.responses.create(model="m", input="Sum?", stream=True)


def assert_steps_of_logprobs(steps, traces):
    assert len(steps) == sum(trace.n_steps for trace in traces)
    for trace in traces:
        own = [dataclasses.asdict(step) for step in steps if step.row == trace.sample]
        assert [x.pop("index") for x in own] == [*range(trace.n_steps)]
        assert [x.pop("last") for x in own] == [False] * (trace.n_steps - 1) + [True]
        for i, step in enumerate(own):
            csd = {name: [np.nan, *values][i] for name, values in trace.csd.items()}
            assert step.pop("csd") == pytest.approx(csd, rel=1e-6, abs=1e-7, nan_ok=True)
            del step["row"]
            np.testing.assert_equal(
                step, {name: trace.steps[name][i] if name in trace.steps else None for name in step}
            )


def assert_same(found, expected):
    for pair in zip(found, expected, strict=True):
        toy.assert_same(*pair)


def follow(chunks, **options):
    """Checks the steps and the traces, and gives the place of the chunk that brought each step."""
    steps, places = [], []
    watched = watch(iter(chunks), steps.append, **options)
    for place, passed in enumerate(watched):
        assert passed is chunks[place]
        places += [place] * (len(steps) - len(places))
    assert_same(watched.traces, from_completion(chunks, **options))
    assert_steps_of_logprobs(steps, watched.traces)
    return places


@pytest.fixture(params=["sync", "async"])
def read(request):
    """Reads a stand-in's stream with a real client. `on_chunk` returns True to leave early."""

    def sync(url, on_step, on_chunk, api, seen):
        with openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=30) as client:
            seen["stream"] = ask(client, api)
            with seen.setdefault("watched", watch(seen["stream"], on_step)) as watched:
                for each in watched:
                    if on_chunk(each):
                        break
            assert seen["stream"].response.is_closed

    async def later(url, on_step, on_chunk, api, seen):
        async def awaited(step):
            await asyncio.sleep(0)
            return on_step(step)

        async with openai.AsyncOpenAI(base_url=url, api_key="key", timeout=30) as client:
            seen["stream"] = await ask(client, api)
            async with seen.setdefault("watched", watch(seen["stream"], awaited)) as watched:
                async for each in watched:
                    if on_chunk(each):
                        break
            assert seen["stream"].response.is_closed

    def run(chunks, on_step, on_chunk, api="chat", raises=()):
        seen = {}
        with stand_in(lambda _: (200, iter(chunks))) as (url, _):
            try:
                given = url, on_step, on_chunk, api, seen
                sync(*given) if request.param == "sync" else asyncio.run(later(*given))
            except raises:
                pass
            else:
                assert not raises
        return seen["watched"].traces

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the completions API
@pytest.mark.parametrize("make", [chat, completions, responses])
def test_chunks_pass_as_they_come_and_steps_as_they_close(read, make):
    sent, chunks, steps, places, received = make(), [], [], [], threading.Semaphore(0)

    def one_by_one():
        for each in sent:
            yield each
            assert received.acquire(timeout=30)

    def on_step(step):
        steps.append(step)
        places.append(len(chunks))
        return 1  # as a file's write would

    traces = read(
        one_by_one(), on_step, lambda x: chunks.append(x) or received.release(), make.__name__
    )
    assert [each.to_dict(warnings=False) for each in chunks] == sent
    assert_same(traces, from_completion(sent))
    assert_steps_of_logprobs(steps, traces)
    assert places == [3, 8, 13] and steps[1].entropy is None and steps[1].csd["top_k/js"] > 0


def test_a_stream_that_is_left_is_closed_and_interrupted(read):
    steps, count = [], itertools.count(1)
    traces = read(chat(), steps.append, lambda _: next(count) == 5)
    assert_same(traces, from_completion(chat()[:5]))
    assert traces[0].finish_reason == "interrupted"
    assert_steps_of_logprobs(steps, traces)


@pytest.mark.parametrize("fault", [None, {"error": {"message": "overloaded"}}])
def test_a_stream_that_breaks_raises_and_keeps_what_came(read, fault):
    steps = []
    traces = read([*chat()[:5], fault], steps.append, lambda _: None, raises=Exception)
    assert [(x.text, x.finish_reason) for x in traces] == [("Add 3.\nSo 7", "interrupted")]
    assert_steps_of_logprobs(steps, traces)


def test_stop_closes_the_stream(read):
    steps, chunks = [], []
    (trace,) = read(chat(), lambda step: steps.append(step) or STOP, chunks.append)
    assert (len(chunks), trace.text, trace.finish_reason) == (4, "Add 3.\nSo", "criterion")
    assert trace.meta == {"stopped_at_step": 0} and trace.cut_off
    assert_steps_of_logprobs(steps, [trace])


def interleaved(*streams):
    return [x for group in itertools.zip_longest(*streams) for x in group if x]


def test_choices_have_their_own_steps():
    assert follow(interleaved(chat(TOKENS[:5]), chat(index=1))) == [6, 7, 10, 14, 19]


@pytest.mark.parametrize(
    ("stopped", "reasons"),
    [({0}, ["stop", "stop"]), ({1}, ["stop", "criterion"]), ({0, 1}, ["criterion"] * 2)],
)
def test_a_stream_goes_on_while_any_choice_is_wanted(stopped, reasons):
    chunks = interleaved(chat(TOKENS[:5]), chat(index=1))
    watched = watch(chunks, lambda step: STOP if step.row in stopped else None)
    passed = [*watched]
    assert [trace.finish_reason for trace in watched.traces] == reasons
    assert [x.text for x in watched.traces] == [x.text for x in from_completion(passed)]


def test_stop_waits_for_a_choice_that_was_asked_for_and_has_not_begun():
    watched = watch(chat() + chat(index=1), lambda _: STOP, request={"n": 2})
    assert len([*watched]) == 14 + 4


@given(
    st.lists(
        st.sampled_from([*toy.WORDS, *"a.\n ;-1<", "<think>", "</think>", "</", "think>", "<|x|>"]),
        max_size=25,
    ),
    st.sampled_from(["line", "paragraph", "sentence", 1, 3, [";"]]),
    st.integers(1, 3),
    st.integers(0, 4),
)
def test_any_text_gives_the_traces_steps(tokens, rule, size, held):
    """A chunk has `size` tokens, and the server holds back `held` characters of the text."""
    tokens = ["First", *tokens]
    scored, text, chunks, sent = entries(tokens)[0], "", [], 0
    for at in range(0, len(tokens), size):
        text += "".join(tokens[at : at + size]).replace("<|x|>", "")
        end = max(1, len(text) - held)
        chunks.append(chunk({"content": text[sent:end]}, scored[at : at + size]))
        sent = end
    follow([*chunks, chunk({"content": text[sent:]}, reason="stop")], steps=rule)


def stream_of(*rows):
    """Each row is a token, its text if that differs, and the field of that if not the content."""
    rows = [(row, row) if isinstance(row, str) else row for row in rows]
    scored = entries([row[0] or " " for row in rows])[0]
    chunks = [
        chunk({(*field, "content")[0]: text}, [] if token is None else [x])
        for (token, text, *field), x in zip(rows, scored, strict=True)
    ]
    return [*chunks, chunk({}, reason="stop")]


def thought(*tokens):
    return [(token, token, "reasoning_content") for token in tokens]


def unsaid(*tokens):
    return [(token, "") for token in tokens]


THOUGHT, ANSWER = thought("Hm", ".\n", "Yes", ".\n"), ["It", " is", "\n", "7", "."]
CHANNEL = ("<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>")
AWKWARD = {
    "thinking": ([*unsaid("<think>", "\n"), *THOUGHT, *unsaid("</think>", "\n\n")], [5, 8, 11]),
    "thinking with no markers": (THOUGHT[:3], [3, 6]),
    "channels": (
        [*unsaid("<|channel|>", "analysis", "<|message|>"), *THOUGHT, *unsaid(*CHANNEL)],
        [6, 13, 16],
    ),
    "thinking with no tokens": ([(None, *row[1:]) for row in THOUGHT], [7]),
    "a split character": (["A", (b"\xe2\x88", ""), (b"\x9a", "√"), "\n"], [4, 7]),
    "a garbled character": (["A", (LOST, ""), (LOST, "√"), "2", "\n"], [5, 8]),
    "a vocabulary's spelling": (["A", ("Ġb", " b"), ("Ċ", "\n")], [3, 6]),
    "text with no tokens": (["A", (None, " bee"), " c", "\n"], [4, 7]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_steps_come_on_time_where_tokens_and_text_differ(case):
    rows, places = AWKWARD[case]
    chunks = stream_of(*rows, *ANSWER)
    assert follow(chunks, token_classes=["numbers"]) == [*places, len(chunks) - 1]


def test_tokens_past_a_stop_string_close_no_step():
    assert follow(stream_of("A", "\n", "B", *unsaid("\n", "Q", ":"))) == [2, 6]


def test_a_tool_call_is_part_of_the_last_steps():
    call = {"tool_calls": [{"index": 0, "function": {"name": "add", "arguments": '{"a": 1}'}}]}
    assert follow([*chat()[:5], chunk(call), chunk({}, reason="tool_calls")]) == [3, 6, 6]


def test_lines_of_events_and_streams_of_other_servers():
    scored = entries(TOKENS)[0]
    lines = [line for x in chat() for line in (f"data: {json.dumps(x)}".encode(), b"")]
    assert follow([*lines, b"data: [DONE]"]) == [6, 16, 26]
    tgi = [{"token": {"text": x["token"], "logprob": -1}, "generated_text": None} for x in scored]
    tgi[-1] |= {"generated_text": "".join(TOKENS), "details": {"finish_reason": "length"}}
    assert follow(tgi) == [3, 8, 12]

    def sglang(size):
        details = {"output_token_logprobs": [[-1.0, 5, x] for x in TOKENS[:size]]}
        details |= {"completion_tokens": size, "finish_reason": None}
        return {"text": "".join(TOKENS[:size]), "meta_info": details}

    assert follow([*map(sglang, range(1, 11))]) == [3, 8]


def test_steps_that_the_end_contradicts_are_warned_of():
    chunks, steps = responses(), []
    chunks[-1]["response"]["output"][0]["content"] = [
        {"text": "Add", "logprobs": entries(["Add"])[0]}
    ]
    with pytest.warns(RuntimeWarning, match="differ from those of its trace"):
        [*watch(chunks, steps.append)]
    assert [step.last for step in steps] == [False, False, True]


def test_a_step_whose_text_the_end_keeps_and_whose_tokens_it_changes_is_warned_of():
    garbled = [(LOST, "", "reasoning_content"), (LOST, "√", "reasoning_content")]
    rows = *thought("First", " cat"), *garbled, *thought("2", " cat", " cat", ". ")
    chunks, steps = stream_of(*rows, "First", ". ", "\n\n", ".\n", "\n\n", "$$"), []
    with pytest.warns(RuntimeWarning, match="differ from those of its trace"):
        [*(watched := watch(chunks, steps.append, steps=4))]
    (trace,) = watched.traces
    assert [step.text for step in steps] == trace.steps["text"]
    assert [step.logprob for step in steps] != trace.steps["logprob"].tolist()


@pytest.mark.parametrize("garbled", [False, True])
def test_the_work_is_linear(monkeypatch, garbled):
    read, reply_text, measured = [], streamed_steps.reply_text, streamed_steps.measured

    def counted(function):
        return lambda choice, *rest: read.append(len(choice.tokens)) or function(choice, *rest)

    monkeypatch.setattr(streamed_steps, "reply_text", counted(reply_text))
    monkeypatch.setattr(streamed_steps, "measured", counted(measured))
    monkeypatch.setattr(streamed_steps, "_FREE_TOKENS", 0)
    line = stream_of(*["So"] * 17, (LOST if garbled else "√", "√"), " 2", "\n")[:-1]
    places = follow(line * 100)
    assert sum(read) < (20 if garbled else 2.1) * 2000
    assert all(place <= 20 * (i + 1) * (1.1 if garbled else 1) for i, place in enumerate(places))
    assert len(places) >= 90


def test_an_exact_trace_gives_its_steps_as_its_choice_ends():
    exact, steps = toy.track(toy.encode(*TOKENS)), []
    end = chunk({}, reason="length", stepdiv=as_json(exact))
    watched = watch([*(chunk({"content": x}) for x in TOKENS), end], steps.append)
    assert [len(steps) for _ in watched] == [0] * len(TOKENS) + [3]
    assert_same(watched.traces, [exact])
    assert_steps(steps, [exact])

    watched = watch([*chat()[:-1], end], (steps := []).append)
    list(watched)
    assert_same(watched.traces, [exact])
    assert_steps_of_logprobs(steps, from_completion(chat()))


def test_a_callbacks_exception_comes_out_of_the_loop_and_loses_nothing():
    chunks, steps, passed = chat(), [], []
    watched = watch(chunks, lambda step: steps.append(step) or 1 / step.index)
    with pytest.raises(ZeroDivisionError):
        for each in watched:
            passed.append(each)
    assert [*passed, *watched] == chunks
    assert_steps_of_logprobs(steps, watched.traces)


@pytest.mark.parametrize(
    ("chunks", "kind", "message"),
    [
        ([chunk({"content": "a\nb"}, reason="stop")], ValueError, "logprobs=True"),
        ([*chat()[:2], {"error": "down"}, *chat()[2:]], ServerFailure, "down"),
        ([*chat()[:2], 5], TypeError, "must be a dict"),
        ([{"id": 1}], ValueError, "not a server's reply"),
        ([chunk({"content": "a\nb"})], ValueError, "where stepdiv serve puts a trace"),
    ],
)
def test_what_gives_no_trace_still_passes(chunks, kind, message):
    watched = watch(chunks)
    assert [*watched] == chunks
    with pytest.raises(kind, match=message):
        _ = watched.traces
    with pytest.warns(UserWarning, match=f"on_step could not follow.*{message}"):
        assert [*watch(chunks, id)] == chunks


def test_a_stream_that_ends_before_its_first_token():
    steps, opened = [], [*chat(index=0), chunk({"role": "assistant", "content": ""}, index=1)]
    with watch(opened, steps.append) as watched:
        list(watched)
    whole, empty = watched.traces
    assert (whole.finish_reason, empty.finish_reason, empty.n_tokens) == ("stop", "interrupted", 0)
    assert {step.row for step in steps} == {0}
    with watch(chat()) as unread:
        pass
    assert unread.traces == []


def test_the_events_of_openais_stream_helper():
    chunks = [chunk({"role": "assistant"}), *chat()]
    sent = [each | {"object": "chat.completion.chunk", "created": 1} for each in chunks]
    with stand_in(lambda _: (200, iter(sent))) as (url, _):
        client, steps = openai.OpenAI(base_url=url, api_key="key"), []
        with client.chat.completions.stream(model="m", messages=[]) as stream:
            events = list(watched := watch(stream, steps.append))
    assert_same(watched.traces, from_completion(chunks))
    assert_same(from_completion(events), watched.traces)
    assert_steps_of_logprobs(steps, watched.traces)


def test_what_is_no_stream_is_refused():
    async def later(step=None):
        yield

    async def callback(step=None):
        pass

    whole = openai.types.chat.ChatCompletion.construct(choices=[])
    for reply in (whole, {"choices": []}, "data: {}", None):
        with pytest.raises(TypeError, match="stream=True"):
            watch(reply)
    with pytest.raises(TypeError, match="await the request first"):
        watch(request := callback())
    request.close()
    for on_step in (callback, lambda step: callback(step)):
        with pytest.raises(TypeError, match="only in `async for`"):
            [*watch(chat(), on_step)]
    with pytest.raises(TypeError, match=r"stepdiv\.watch"):
        from_completion(later())
    with pytest.raises(RuntimeError, match="iterate over"):
        _ = watch(chat()).traces
    with pytest.raises(ValueError, match="steps must be"):
        watch(chat(), steps="word")
