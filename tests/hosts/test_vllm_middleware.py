"""The server's own logic, over the stand-in's engine. test_vllm_serve.py runs the real server."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
import toy
import vllm_stand_in
from vllm_stand_in import LLM, SamplingParams, logits_of

import stepdiv
from stepdiv.cli.serve import Describer, check_classifier
from stepdiv.hosts import Middleware, TracedEngine, worker_settings


class AsyncLLM:
    def __init__(self, **options):
        self.llm, self.done = (
            LLM(num_speculative_tokens=2, **stepdiv.vllm.engine_arguments(**options)),
            {},
        )

    async def collective_rpc(self, method, args):
        return self.llm.collective_rpc(method, args)

    async def generate(self, prompt, params, name):
        self.llm.add_request(name, {"prompt_token_ids": prompt}, params)
        try:
            while name not in self.done:
                self.done |= {output.request_id: output for output in self.llm.step()}
                await asyncio.sleep(0)
        finally:
            self.llm.abort_request([name])
        yield SimpleNamespace(**vars(self.done.pop(name)), prompt_token_ids=prompt)


async def one_after_another(*iterators):
    for i, iterator in enumerate(iterators):
        async for item in iterator:
            yield i, item


def event(**fields):
    return f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n".encode()


@pytest.fixture
def server(monkeypatch):
    vllm_stand_in.install(monkeypatch)
    merging = SimpleNamespace(merge_async_iterators=one_after_another)
    monkeypatch.setitem(sys.modules, "vllm.utils.async_utils", merging)
    engine, routes = AsyncLLM(max_rows=2), {}
    fastapi = SimpleNamespace(
        state=SimpleNamespace(engine_client=engine),
        add_api_route=lambda path, f, **_: routes.update({path: f}),
    )

    async def answer(path, body):
        params = SamplingParams(
            n=body.get("n", 1),
            seed=0,
            max_tokens=body.get("max_tokens", 5),
            output_kind=SimpleNamespace(name="FINAL_ONLY"),
        )
        prompt = body["prompt"]
        for _ in range(body.get("turns", 1)):
            (output,) = [x async for x in engine.generate(toy.encode(prompt), params, prompt)]
        if path == "/v1/responses":
            return {"object": "response", "status": "incomplete", "output": []}
        reasons = enumerate(x.finish_reason for x in output.outputs)
        return {"choices": [{"index": i, "finish_reason": reason} for i, reason in reasons]}

    async def app(scope, receive, send):
        start, part = {"type": "http.response.start"}, {"type": "http.response.body"}
        status, sent = 200, (await receive())["body"]
        if b'"stream"' in sent:
            await send(
                start | {"status": 200, "headers": [(b"content-type", b"text/event-stream")]}
            )
            created = event(type="response.created", response={"object": "response"})
            await send(part | {"body": created, "more_body": True})
            reply = await answer(scope["path"], json.loads(sent))
            return await send(part | {"body": event(type="response.incomplete", response=reply)})
        try:
            made.read.append(body := json.loads(sent))
            reply = await answer(scope["path"], body)
        except ValueError:
            status, reply = 400, {}
        await send(start | {"status": status, "headers": []})
        await send(part | {"body": json.dumps(reply).encode()})

    async def post(path="/v1/completions", raw=None, **body):
        sent, received = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": raw or json.dumps(body).encode()})
        await middleware({"type": "http", "path": path, "app": fastapi}, received.get, sent.put)
        status = sent.get_nowait()["status"]
        text = b"".join(sent.get_nowait()["body"] for _ in range(sent.qsize()))
        return status, text if "stream" in body else json.loads(text)

    def make_engine(engine):
        tracker = stepdiv.Tracker(toy.tokenizer(), eos_token_id=[])
        return TracedEngine(engine, tracker, Describer(None), made.wait)

    monkeypatch.setattr(Middleware, "make_engine", make_engine, raising=False)
    middleware = Middleware(app)
    made = SimpleNamespace(post=post, routes=routes, wait=60, read=[], engine=engine)
    return made


def test_clients_wait_for_rows_and_one_that_leaves_frees_its_own(server):
    async def clients():
        leaving = asyncio.create_task(server.post(prompt="gone|x", stepdiv=True, max_tokens=50))
        staying = [server.post(prompt=f"{i}|a\nb", stepdiv=i > 0, n=1 + (i > 0)) for i in range(4)]
        for _ in range(5):
            await asyncio.sleep(0)
        assert (await server.routes["/v1/stepdiv"]())["rows_in_use"] == 1
        leaving.cancel()
        return await asyncio.gather(*staying), await server.routes["/v1/stepdiv"]()

    ((_, untraced), *replies), status = asyncio.run(clients())
    assert untraced == {"choices": [{"index": 0, "finish_reason": "length"}]}
    assert status["rows_in_use"] == 0
    for i, (_, reply) in enumerate(replies, 1):
        for seed, trace in enumerate(stepdiv.from_completion(reply)):
            assert trace.prompt == f"{i}|a\nb"
            toy.assert_numbers(trace, logits_of(trace.prompt_ids.tolist(), seed)[:5])


def test_a_full_table_is_an_error(server):
    async def clients():
        return await asyncio.gather(*(server.post(prompt=f"{i}|a", stepdiv=True) for i in range(3)))

    server.wait = 0
    *served, (status, reply) = asyncio.run(clients())
    assert [x[0] for x in served] == [200, 200]
    assert status == 503 and "--max-rows" in reply["error"]["message"]


@pytest.mark.parametrize("more", [{}, {"stream": True}])
def test_a_response_has_its_trace(server, more):
    _, reply = asyncio.run(server.post("/v1/responses", prompt="|a\nb", stepdiv=True, **more))
    (trace,) = stepdiv.from_completion(reply)
    assert (trace.text, trace.finish_reason) == ("a\nba\n", "length")
    toy.assert_numbers(trace, logits_of(trace.prompt_ids.tolist(), 0)[:5])


def test_a_response_of_several_turns_gets_no_part_of_a_trace(server):
    async def client(**more):
        return await server.post("/v1/responses", prompt="|a", stepdiv=True, turns=2, **more)

    async def clients():
        return await client(), await client(stream=True)

    (status, reply), (_, stream) = asyncio.run(clients())
    assert status == 400 and "a tool that the server runs" in reply["error"]["message"]
    with pytest.raises(ValueError, match="a tool that the server runs"):
        stepdiv.from_completion(stream)


@pytest.mark.parametrize(
    ("path", "more", "message"),
    [
        ("/v1/messages", {}, "does not trace this route"),
        ("/v1/chat/completions/batch", {}, "does not trace this route"),
        ("/invocations", {}, "does not trace this route"),
        ("/a/route/of/next/year", {}, "does not trace this route"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/completions", {"use_beam_search": True}, "beam search"),
        ("/v1/completions", {"stepdiv": {"steps": 2}}, "true or false"),
    ],
)
def test_what_is_not_traced_is_refused_and_not_carried_out(server, path, more, message):
    async def clients():
        refused = await server.post(path, **{"prompt": "|a", "stepdiv": True} | more)
        assert not server.read
        return refused, await server.post(path, **more | {"prompt": "|a", "stepdiv": False})

    (status, reply), (plain_status, plain) = asyncio.run(clients())
    assert status == 400 and message in reply["error"]["message"]
    assert plain_status == 200 and "stepdiv" not in json.dumps(plain)


@pytest.mark.parametrize(("value", "refused"), [(b"true", True), (b"false", False)])
def test_a_form_cannot_ask_for_a_trace(server, value, refused):
    form = b'--x\r\nContent-Disposition: form-data; name="stepdiv"\r\n\r\n%b\r\n--x--\r\n' % value
    _, reply = asyncio.run(server.post("/v1/audio/transcriptions", form))
    assert ("does not trace this route" in json.dumps(reply)) == refused


def test_a_request_that_a_sleep_aborts_before_its_first_token_is_answered_by_vllm(server):
    def abort(name, prompt, params):
        ended = SimpleNamespace(token_ids=[], finish_reason="abort")
        server.engine.done[name] = SimpleNamespace(finished=True, outputs=[ended])

    server.engine.llm.add_request = abort
    reply = asyncio.run(server.post(prompt="|a", stepdiv=True))
    assert reply == (200, {"choices": [{"index": 0, "finish_reason": "abort"}]})


@pytest.mark.parametrize("grammar", [None, "json"])
def test_a_gate_of_other_settings_is_refused_at_start_up(monkeypatch, grammar):
    vllm_stand_in.install(monkeypatch)
    llm, params = LLM(**stepdiv.vllm.engine_arguments()), SamplingParams(structured_outputs=grammar)
    traces = stepdiv.vllm.generate(llm, [f"{i}|a<eos>" for i in range(8)], params)
    gate = stepdiv.Gate("length", risk=0.9).fit(traces, [True] * 8)

    def start(**options):
        tracker = stepdiv.Tracker(toy.tokenizer(), eos_token_id=[], **options)
        tracker.settings.update(worker_settings(llm.model_config, vllm_stand_in.WIDTH))
        check_classifier(gate, tracker, toy.tokenizer(), "gate")

    start()
    with pytest.raises(ValueError, match="gate cannot judge this server's traces"):
        start(steps="sentence")
