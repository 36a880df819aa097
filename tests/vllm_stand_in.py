"""
As much of vLLM as stepdiv touches, with a scheduler that does at random all that vLLM's may.

Its model writes what the prompt dictates: "2|a\\nb" gives "a\\nb" over and over, from logits seeded
by the prompt and the request's seed.
"""

import importlib
import json
import pkgutil
import random
import sys
import zlib
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace as Namespace

import numpy as np
import torch
import toy

WIDTH, CONTEXT = 300, 64
NAME = "hub/models--some--toy/snapshots/0123"
OTHER = "the key of a request that is not traced"


class VLLMValidationError(Exception):
    pass


@dataclass
class SamplingParams:
    n: int = 1
    seed: int | None = None
    max_tokens: int = 16
    min_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    skip_special_tokens: bool = True
    structured_outputs: object = None
    extra_args: dict | None = None
    output_kind: object = None


def logits_of(prompt_ids, seed):
    return toy.logits_for(range(CONTEXT), zlib.crc32(f"{list(prompt_ids)} {seed}".encode()), WIDTH)


class Penalty:
    def add_request(self, slot, params):
        return False

    def apply(self, logits, ctx):
        return logits * 3


class Request:
    def __init__(self, key, prompt_ids, params):
        self.key, self.prompt, self.params = key, prompt_ids, params
        self.logits, self.output = logits_of(prompt_ids, params.seed), []
        self.script = prompt_ids[prompt_ids.index(*toy.encode("|")) + 1 :]
        self.result, self.calls_after_the_end, self.in_flight = None, 0, False

    def sample(self, chance):
        self.output.append(self.script[len(self.output) % len(self.script)])
        self.in_flight = True
        if self.result:
            self.calls_after_the_end -= 1
            return
        params, end = self.params, None
        before, text = (
            toy.tokenizer().decode(ids, skip_special_tokens=params.skip_special_tokens)
            for ids in (self.output[:-1], self.output)
        )
        old = len(before.rstrip("\ufffd"))
        hits = [s for s in params.stop if s in text and text.rindex(s) + len(s) > old]
        if hits and len(self.output) > params.min_tokens:
            end, self.calls_after_the_end = "stop", chance.randrange(6)
        elif self.output[-1] == toy.tokenizer().eos_token_id:
            end, self.calls_after_the_end = "stop", chance.randrange(2)
        elif len(self.output) == params.max_tokens:
            end = "length"
        if end:
            completion = Namespace(token_ids=list(self.output), finish_reason=end)
            self.result = Namespace(request_id=self.key, finished=True, outputs=[completion])


class LLM:
    """Its own engine, input processor and model runner."""

    def __init__(self, logits_processors=(), worker_extension_cls=None, **given):
        defaults = {"max_num_seqs": 3, "seed": 0, "device": "cpu", "additional_config": {}}
        defaults |= {"speculative_config": None, "enable_batch_sharded_sampling": False}
        config = self.vllm_config = Namespace(**defaults | given, model=NAME, tokenizer=NAME)
        self.model_config = config.model_config = config.parallel_config = config
        self.llm_engine = self.input_processor = self
        self.chance, self.events = random.Random(config.seed), Counter()
        self.waiting, self.running = [], {}
        self.states = Namespace(
            device=torch.device(config.device), max_num_reqs=config.max_num_seqs, vocab_size=WIDTH
        )
        for name in ("prompt_len", "prefill_len"):
            setattr(self.states, name, Namespace(np=np.zeros(config.max_num_seqs, np.int32)))
        own = [pkgutil.resolve_name(name)(config, self.states) for name in logits_processors]
        self.processors = [Penalty(), *own]
        if worker_extension_cls:
            self.worker = pkgutil.resolve_name(worker_extension_cls)()
            self.worker.model_runner = Namespace(
                sampler=Namespace(logits_processors=self.processors)
            )

    def get_tokenizer(self):
        return toy.tokenizer()

    def get_default_sampling_params(self):
        return SamplingParams()

    def collective_rpc(self, method, args=()):
        self.events[method] += 1
        return [None, getattr(self.worker, method)(*json.loads(json.dumps(args)))]

    def process_inputs(self, key, prompt, params, tasks, lora_request=None):
        if len(prompt["prompt_token_ids"]) >= CONTEXT:
            raise VLLMValidationError("the prompt is too long")

    def add_request(self, key, prompt, params, lora_request=None):
        assert params.n == 1
        self.waiting.append(Request(key, prompt["prompt_token_ids"], params))

    def has_unfinished_requests(self):
        return any(each.key != OTHER for each in (*self.waiting, *self.running.values()))

    def abort_request(self, keys):
        self.waiting = [each for each in self.waiting if each.key not in keys]
        self.running = {slot: each for slot, each in self.running.items() if each.key not in keys}

    def step(self):
        self._schedule()
        slots = self.chance.sample(sorted(self.running), self.chance.randint(1, len(self.running)))
        batch = [self.running[slot] for slot in slots]
        for each in batch:
            known = len(each.prompt) + len(each.output)
            each.computed = min(known, each.computed + self.chance.randint(1, 12))
        sampled = [each.computed == len(each.prompt) + len(each.output) for each in batch]
        self.events["chunks"] += sampled.count(False)
        # A row in the middle of a prompt has logits too, which nobody may use.
        rows = [
            e.logits[len(e.output)] + (0 if s else np.nan)
            for e, s in zip(batch, sampled, strict=True)
        ]
        fed = [[*each.prompt, *each.output][each.computed - 1] for each in batch]
        ctx = Namespace(
            idx_mapping_np=np.array(slots),
            seq_lens_upper_bound_np=np.array([each.computed for each in batch] + [0]),
            input_ids=torch.tensor(fed, dtype=torch.int32).to(self.states.device),
        )
        logits = torch.stack(rows).to(self.states.device)
        for processor in self.processors:
            logits = processor.apply(logits, ctx)
        for each, counts in zip(batch, sampled, strict=True):
            if counts:
                each.sample(self.chance)
        done = [each for each in batch if each.result and not each.calls_after_the_end]
        self.abort_request([each.key for each in done])
        return [each.result for each in done if each.key != OTHER]

    def _schedule(self):
        if self.running and self.chance.random() < 0.15:
            preempted = self.running.pop(self.chance.choice(sorted(self.running)))
            if preempted.in_flight and not preempted.result and self.chance.random() < 0.3:
                preempted.output.pop()
            preempted.in_flight = False
            self.waiting.insert(self.chance.randint(0, len(self.waiting)), preempted)
            self.events["preemptions"] += 1
        if self.chance.random() < 0.05:
            self.waiting.insert(0, Request(OTHER, toy.encode("|x"), SamplingParams(max_tokens=2)))
        while self.waiting and (free := set(range(self.states.max_num_reqs)) - set(self.running)):
            slot, request = self.chance.choice(sorted(free)), self.waiting.pop(0)
            self.running[slot], request.computed = request, 0
            self.states.prompt_len.np[slot] = len(request.prompt)
            self.states.prefill_len.np[slot] = len(request.prompt) + len(request.output)
            for processor in self.processors:
                processor.add_request(slot, request.params)


def install(monkeypatch, version="0.35.0"):
    modules = {
        "vllm": {"__version__": version},
        "vllm.exceptions": {"VLLMValidationError": VLLMValidationError},
        "vllm.inputs": {"tokens_input": lambda ids: {"prompt_token_ids": ids}},
        "vllm.sampling_params": {"RequestOutputKind": Namespace(FINAL_ONLY=2)},
        "vllm.tokenizers": {"cached_tokenizer_from_config": lambda config: toy.tokenizer()},
        "vllm.v1.worker.gpu.sample.logits_processor": {"LogitsProcessor": object},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, Namespace(**contents))
    # The module is made anew on the stand-in, and forgotten with it.
    worker = "stepdiv.hosts.vllm_worker"
    monkeypatch.setitem(sys.modules, worker, None)
    del sys.modules[worker]
    importlib.import_module(worker)
