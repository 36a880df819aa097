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
from stepdiv.cli.serve import Describer
from stepdiv.hosts import Middleware, TracedEngine


class AsyncLLM:
    def __init__(self, **options):
        self.llm, self.done = LLM(**stepdiv.vllm.engine_arguments(**options)), {}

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


@pytest.fixture
def server(monkeypatch):
    vllm_stand_in.install(monkeypatch)
    merging = SimpleNamespace(merge_async_iterators=one_after_another)
    monkeypatch.setitem(sys.modules, "vllm.utils.async_utils", merging)
    engine, routes = AsyncLLM(max_rows=2), {}
    scope = {"type": "http", "path": "/v1/completions"}
    scope["app"] = SimpleNamespace(
        state=SimpleNamespace(engine_client=engine),
        add_api_route=lambda path, f, **_: routes.update({path: f}),
    )

    async def app(scope, receive, send):
        body, status = json.loads((await receive())["body"]), 200
        params = SamplingParams(
            n=body.get("n", 1),
            seed=0,
            max_tokens=body.get("max_tokens", 5),
            output_kind=SimpleNamespace(name="FINAL_ONLY"),
        )
        try:
            (output,) = [
                x async for x in engine.generate(toy.encode(body["prompt"]), params, body["prompt"])
            ]
            reply = {
                "choices": [
                    {"index": i, "finish_reason": x.finish_reason}
                    for i, x in enumerate(output.outputs)
                ]
            }
        except ValueError:
            status, reply = 400, {}
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    async def post(**body):
        sent, received = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        await middleware(scope, received.get, sent.put)
        return sent.get_nowait()["status"], json.loads(sent.get_nowait()["body"])

    def make_engine(engine):
        tracker = stepdiv.Tracker(toy.tokenizer(), eos_token_id=[])
        return TracedEngine(engine, tracker, Describer(None), made.wait)

    monkeypatch.setattr(Middleware, "make_engine", make_engine, raising=False)
    middleware, made = Middleware(app), SimpleNamespace(post=post, routes=routes, wait=60)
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
