"""Traces requests as they pass through the engine of vLLM's server."""

import asyncio
import contextvars
import copy
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.tracker import Tracker
from stepdiv.hosts.vllm_requests import KEY
from stepdiv.hosts.vllm_support import (
    NO_PROCESSOR,
    NO_ROW,
    complete,
    first_answer,
    keyed,
    request_settings,
)


@dataclass
class Exchange:
    """One HTTP request. Its traces are kept nowhere else, so no other client can reach them."""

    one_turn: bool = False
    """Whether its reply has room for one trace, though the server may generate again for a tool."""
    traced: bool = False
    choices: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    """By the index of the choice."""
    refusal: tuple[int, str] | None = None
    """An HTTP status and a message, if stepdiv ended the request."""

    def refuse(self, status: int, message: str) -> ValueError:
        self.refusal = status, message
        return ValueError(message)


current: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar("exchange", default=None)


class TracedEngine:
    """Replaces an `AsyncLLM`'s `generate`. A sample waits here for a row of the tracker."""

    def __init__(
        self, engine: Any, tracker: Tracker, describe: Callable[[Trace], Any], wait: float
    ) -> None:
        self._engine, self._tracker, self._describe, self._wait = engine, tracker, describe, wait
        self._generate, engine.generate = engine.generate, self.generate
        self._starting, self._rows = asyncio.Lock(), 0
        self._free = asyncio.Semaphore(0)
        self._releases: set[asyncio.Task[None]] = set()

    async def _ask(self, method: str, otherwise: str, *arguments: Any) -> Any:
        return first_answer(await self._engine.collective_rpc(method, args=arguments), otherwise)

    async def _start(self) -> None:
        async with self._starting:
            if not self._rows:
                self._rows, *_ = await self._ask("stepdiv_begin", NO_PROCESSOR)
                self._free = asyncio.Semaphore(self._rows)

    async def status(self) -> dict[str, Any]:
        await self._start()
        in_use = await self._ask("stepdiv_discard", NO_PROCESSOR, [])
        return {"settings": self._tracker.settings, "rows": self._rows, "rows_in_use": in_use}

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **more: Any) -> Any:
        params, exchange = sampling_params, current.get()
        if KEY in (params.extra_args or ()):  # only this class may name a row
            params = copy.copy(params)
            params.extra_args = {name: x for name, x in params.extra_args.items() if name != KEY}
        if not (exchange and exchange.traced):
            return self._generate(prompt, params, request_id, **more)
        if exchange.refusal:
            raise ValueError(exchange.refusal[1])
        if exchange.one_turn and exchange.choices:
            raise exchange.refuse(400, "stepdiv cannot trace across a tool that the server runs")
        first, exchange.choices = exchange.choices, exchange.choices + params.n
        samples = [
            self._sample(exchange, first, i, prompt, params, request_id, more)
            for i in range(params.n)
        ]
        return self._merged(samples, params.output_kind.name == "FINAL_ONLY")

    async def _merged(self, samples: list[Any], at_once: bool) -> AsyncIterator[Any]:
        """As vLLM gives the samples of one request."""
        from vllm.utils.async_utils import merge_async_iterators

        left, finished = len(samples), []
        async with aclosing(merge_async_iterators(*samples)) as outputs:
            async for _, output in outputs:
                left -= output.finished
                output.finished = not left
                if at_once:
                    finished += output.outputs
                    output.outputs = sorted(finished, key=lambda each: each.index)
                if output.finished or not at_once:
                    yield output

    async def _sample(
        self,
        exchange: Exchange,
        first: int,
        sample: int,
        prompt: Any,
        shared: Any,
        request_id: str,
        more: dict[str, Any],
    ) -> AsyncIterator[Any]:
        await self._start()
        try:
            async with asyncio.timeout(self._wait):
                await self._free.acquire()
        except TimeoutError:
            why = f"all {self._rows} rows are in use; try again, or raise --max-rows"
            raise exchange.refuse(503, why) from None
        (key, params), ids, collected = keyed(shared, sample), list[int](), False
        outputs = self._generate(prompt, params, f"{sample}_{request_id}", **more)
        try:
            async for output in outputs:
                (own,) = output.outputs
                ids[len(ids) if params.output_kind.name == "DELTA" else 0 :] = own.token_ids
                own.index, output.request_id = sample, request_id
                if output.finished and ids:  # a sleep or a pause may abort it before its first
                    try:
                        (packed,) = await self._ask("stepdiv_collect", NO_ROW, [(key, len(ids))])
                        collected = True
                        exchange.results[first + sample] = await asyncio.to_thread(
                            self._result, packed, output, params, ids, more.get("lora_request")
                        )
                    except RuntimeError as error:
                        raise exchange.refuse(500, str(error)) from None
                yield output
        finally:
            # This task may have been cancelled, and could then wait for nothing.
            release = asyncio.create_task(self._release(outputs, None if collected else key))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)

    def _result(
        self, packed: Any, output: Any, params: Any, ids: list[int], lora_request: Any
    ) -> Any:
        numbers, stopped = packed
        (trace,) = self._tracker.unpack([numbers], prompts=[output.prompt_token_ids or []])
        complete(trace, stopped, ids, output.outputs[0].finish_reason)
        trace.settings |= request_settings(params, lora_request)
        trace.sample = output.outputs[0].index
        return self._describe(trace)

    async def _release(self, outputs: Any, key: str | None) -> None:
        try:
            await outputs.aclose()  # which aborts the request, if it still runs
            if key:
                await self._ask("stepdiv_discard", NO_PROCESSOR, [key])
        finally:
            self._free.release()
