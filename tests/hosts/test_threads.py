"""Whose recording a call joins, when several users share a model."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import toy
from stepping import assert_steps
from transformers import TextIteratorStreamer

import stepdiv


@pytest.fixture
def model():
    model = tiny.model()
    before = dict(vars(model))
    yield model
    assert vars(model) == before


def request(prompt, **options):
    return {"input_ids": torch.tensor([toy.encode(prompt)]), "max_new_tokens": 4, **options}


def elsewhere(function, **arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, **arguments).result()


def prompts(recording):
    return [trace.prompt for trace in recording.traces]


def test_each_thread_gets_its_own_calls_with_its_own_options(model):
    together = threading.Barrier(4, timeout=60)

    def serve(user):
        steps, options = [], {"num_beams": 2} if user == 3 else {}
        with stepdiv.record(model, toy.tokenizer(), steps=user, on_step=steps.append) as recording:
            together.wait()
            for turn in "ab":
                model.generate(**request(f"{user}{turn}", **options))
            together.wait()
        assert_steps(steps, recording.traces)
        assert {trace.settings["steps"] for trace in recording.traces} == {user}
        return prompts(recording)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(1, 5))) == [[f"{i}a", f"{i}b"] for i in range(1, 5)]


def test_each_task_gets_the_calls_that_it_sends_to_threads(model):
    async def serve(prompt, together):
        with stepdiv.record(model, toy.tokenizer()) as recording:
            await together.wait()
            await asyncio.to_thread(model.generate, **request(prompt))
        return prompts(recording)

    async def both():
        together = asyncio.Barrier(2)
        return await asyncio.gather(serve("a", together), serve("b", together))

    assert asyncio.run(both()) == [["a"], ["b"]]


def test_the_event_loop_goes_on_while_an_async_block_waits_for_its_call(model):
    began, may_go_on = threading.Event(), threading.Event()

    def held(ids, scores):
        began.set()
        assert may_go_on.wait(20)
        return scores

    async def leave_early():
        async with stepdiv.record(model, toy.tokenizer()) as recording:
            arguments = request("a", logits_processor=[held])
            threading.Thread(target=recording.generate, kwargs=arguments).start()
            await asyncio.to_thread(began.wait)
            asyncio.get_running_loop().call_soon(may_go_on.set)
        return prompts(recording)

    assert asyncio.run(leave_early()) == ["a"]


def test_another_users_call_never_joins_a_recording_whose_own_thread_generates(model):
    steps = []
    with stepdiv.record(model, toy.tokenizer(), on_step=steps.append) as recording:
        elsewhere(model.generate, **request("before"))
        model.generate(**request("mine"))
        elsewhere(model.generate, **request("after"))
    assert prompts(recording) == ["mine"]
    assert_steps(steps, recording.traces)


def test_a_recording_that_leaves_generating_to_other_threads_gets_their_calls(model):
    steps = []
    with stepdiv.record(model, toy.tokenizer(), on_step=steps.append) as recording:
        for prompt in "ab":
            elsewhere(model.generate, **request(prompt))
    assert prompts(recording) == ["a", "b"]
    assert_steps(steps, recording.traces)


@pytest.mark.parametrize("named", [False, True])
def test_streamers_of_two_users(model, named):
    together = threading.Barrier(2, timeout=60)

    def serve(prompt):
        streamer = TextIteratorStreamer(toy.tokenizer(), skip_prompt=True, timeout=60)
        with stepdiv.record(model, toy.tokenizer()) as recording:
            together.wait()
            target = recording.generate if named else model.generate
            threading.Thread(target=target, kwargs=request(prompt, streamer=streamer)).start()
            list(streamer)
            together.wait()
        return prompts(recording)

    with ThreadPoolExecutor(2) as pool:
        served = [pool.submit(serve, prompt) for prompt in "ab"]
    if named:
        assert [future.result() for future in served] == [["a"], ["b"]]
    else:
        assert all("recording.generate" in str(future.exception()) for future in served)


def test_a_call_that_may_be_another_users_is_never_refused(model):
    embeds = model.get_input_embeddings()(torch.tensor([toy.encode("ab")]))
    options = {"inputs_embeds": embeds, "num_beams": 2, "max_new_tokens": 2}
    expected = model.generate(**options)
    with stepdiv.record(model, toy.tokenizer()):
        assert torch.equal(elsewhere(model.generate, **options), expected)
        model.generate(**request("mine"))
    with pytest.raises(RuntimeError, match="inputs_embeds"), stepdiv.record(model, toy.tokenizer()):
        elsewhere(model.generate, **options)
