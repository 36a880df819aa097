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
from collections import Counter, deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace as Namespace

import numpy as np
import torch
import toy
from torch.utils._python_dispatch import TorchDispatchMode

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
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    structured_outputs: object = None
    extra_args: dict | None = None
    output_kind: object = None


def logits_of(prompt_ids, seed):
    return toy.logits_for(range(CONTEXT), zlib.crc32(f"{list(prompt_ids)} {seed}".encode()), WIDTH)


@dataclass
class InputBatch:
    idx_mapping_np: np.ndarray
    expanded_idx_mapping: torch.Tensor
    expanded_local_pos: torch.Tensor
    outcome: object


@dataclass
class SamplerOutput:
    sampled_token_ids: torch.Tensor
    num_sampled: torch.Tensor


class Sampler:
    def __call__(self, logits, input_batch):
        logits *= 3  # as a penalty might
        return input_batch.outcome


class RejectionSampler:
    def __call__(self, logits, input_batch, draft_logits=None):
        assert draft_logits == "the drafter's"
        return Sampler()(logits, input_batch)


class SleepPool(TorchDispatchMode):
    """Takes the tensors that its own thread allocates, as torch's `use_mem_pool` does."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.tensors.append(result)
        return result


class Request:
    def __init__(self, key, prompt_ids, params):
        self.key, self.prompt, self.params = key, prompt_ids, params
        self.logits = logits_of(prompt_ids, params.seed)
        self.script = prompt_ids[prompt_ids.index(*toy.encode("|")) + 1 :]
        self.output, self.in_flight = [], deque()
        """The tokens that the scheduler has read, and those of each batch that it has not."""
        self.result, self.batches_left = None, None

    def sample(self, drafts, chance):
        """Its rows of logits and its new tokens. A row that nobody may use is NaN."""
        drawn = len(self.output) + sum(map(len, self.in_flight))
        self.computed += chance.randint(1, 12)
        is_prompt = self.computed < self.prefill_len
        rows = 1 if is_prompt else 1 + chance.randint(0, drafts)
        places = range(drawn, drawn + (0 if is_prompt else chance.randint(1, rows)))
        logits = torch.full((rows, WIDTH), np.nan)
        logits[: len(places)] = self.logits[[at % CONTEXT for at in places]]
        self.in_flight.append(tokens := [self.script[at % len(self.script)] for at in places])
        return logits, tokens

    def read(self, tokens, chance, trims):
        """The scheduler sees an end token or the limit at once, and hears of a stop string late."""
        params = self.params
        ends = params.stop_token_ids + ([] if params.ignore_eos else toy.encode("<eos>"))
        if self.result:
            self.output += tokens
            self.batches_left -= 1
            return
        reason = length = None
        for token in tokens:
            self.output.append(token)
            if not reason and self._ends_with_a_stop_string():
                reason, length, self.batches_left = "stop", len(self.output), chance.randrange(6)
            if token in ends or len(self.output) == params.max_tokens:
                reason, self.batches_left = reason or ("stop" if token in ends else "length"), 0
                break
        if reason:
            ids = self.output[: length if trims else None]
            completion = Namespace(token_ids=ids, finish_reason=reason)
            self.result = Namespace(request_id=self.key, finished=True, outputs=[completion])

    def _ends_with_a_stop_string(self):
        params = self.params
        before, text = (
            toy.tokenizer().decode(ids, skip_special_tokens=params.skip_special_tokens)
            for ids in (self.output[:-1], self.output)
        )
        old = len(before.rstrip("\ufffd"))
        hits = [s for s in params.stop if s in text and text.rindex(s) + len(s) > old]
        return hits and len(self.output) > params.min_tokens


_DEFAULTS = {
    "max_num_seqs": 3,
    "max_concurrent_batches": 2,
    "num_speculative_tokens": 0,
    "seed": 0,
    "device": "cpu",
    "head_dtype": torch.float32,
    "additional_config": {},
    "distributed_executor_backend": "uni",
    "enable_batch_sharded_sampling": False,
    "enable_sleep_mode": False,
    "enable_cumem_allocator": False,
    "is_diffusion": False,
    "trims_at_stop_strings": True,
}


class LLM:
    """Its own engine, input processor and model runner."""

    def __init__(self, logits_processors=(), worker_extension_cls=None, **given):
        config = self.vllm_config = Namespace(**_DEFAULTS | given, model=NAME, tokenizer=NAME)
        config.speculative_config = config if config.num_speculative_tokens else None
        self.model_config = config.model_config = config.parallel_config = config
        self.llm_engine = self.input_processor = self
        self.chance, self.events = random.Random(config.seed), Counter()
        self.waiting, self.running, self.batches, self.asleep = [], {}, deque(), False
        self.states = Namespace(
            device=torch.device(config.device), max_num_reqs=config.max_num_seqs, vocab_size=WIDTH
        )
        for name in ("prompt_len", "prefill_len"):
            setattr(self.states, name, Namespace(np=np.zeros(config.max_num_seqs, np.int32)))
        with SleepPool() if config.enable_sleep_mode else nullcontext() as self.pool:
            self.processors = [
                pkgutil.resolve_name(name)(config, self.states) for name in logits_processors
            ]
        self.sampler, self.rejection_sampler = Sampler(), RejectionSampler()
        self.sampler.logits_processors = self.processors
        if worker_extension_cls:
            self.worker = pkgutil.resolve_name(worker_extension_cls)()
            self.worker.model_runner = self

    def get_tokenizer(self):
        return toy.tokenizer()

    def get_default_sampling_params(self):
        return SamplingParams()

    def collective_rpc(self, method, args=()):
        self.events[method] += 1
        return [None, getattr(self.worker, method)(*json.loads(json.dumps(args)))]

    def sleep(self):
        self.asleep = True

    def wake_up(self):
        self.asleep = False

    def is_sleeping(self):
        return self.asleep

    def process_inputs(self, key, prompt, params, tasks, lora_request=None):
        if len(prompt["prompt_token_ids"]) >= CONTEXT:
            raise VLLMValidationError("the prompt is too long")

    def add_request(self, key, prompt, params, lora_request=None):
        assert params.n == 1
        self.waiting.append(Request(key, prompt["prompt_token_ids"], params))

    def get_num_unfinished_requests(self):
        return sum(each.key != OTHER for each in (*self.waiting, *self.running.values()))

    def has_unfinished_requests(self):
        return self.get_num_unfinished_requests() > 0

    def abort_request(self, keys):
        self.waiting = [each for each in self.waiting if each.key not in keys]
        self.running = {slot: each for slot, each in self.running.items() if each.key not in keys}

    def step(self):
        """Sample one batch, and read the oldest if no more may be in flight, or now and then."""
        self._schedule()
        if self.running:
            self._sample()
        has_room = len(self.batches) < self.vllm_config.max_concurrent_batches
        if not self.batches or (has_room and self.running and self.chance.random() < 0.9):
            return []
        alive, done = [*self.waiting, *self.running.values()], []
        for each, tokens in self.batches.popleft():
            if each in alive and each.in_flight and each.in_flight[0] is tokens:
                trims = self.vllm_config.trims_at_stop_strings
                each.read(each.in_flight.popleft(), self.chance, trims)
                done += [each] * (each.batches_left == 0)
        self.abort_request([each.key for each in done])
        return [each.result for each in done if each.key != OTHER]

    def _sample(self):
        slots = self.chance.sample(sorted(self.running), self.chance.randint(1, len(self.running)))
        batch, drafts = [self.running[x] for x in slots], self.vllm_config.num_speculative_tokens
        logits, tokens = zip(*(each.sample(drafts, self.chance) for each in batch), strict=True)
        self.batches.append(list(zip(batch, tokens, strict=True)))
        self.events["chunks"] += tokens.count([])
        self.events["accepted"] += sum(len(own[1:]) for own in tokens)
        self.events["rejected"] += sum(map(len, logits)) - sum(len(own) or 1 for own in tokens)

        def sent(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype).to(self.states.device)

        rows = [(slot, i) for slot, own in zip(slots, logits, strict=True) for i in range(len(own))]
        padded = sent([own + [-1] * (1 + drafts - len(own)) for own in tokens], torch.int64)
        outcome = SamplerOutput(padded, sent(list(map(len, tokens))))
        inputs = InputBatch(np.array(slots), *map(sent, zip(*rows, strict=True)), outcome)
        logits = torch.cat(logits).to(self.states.device)
        if len(rows) > len(slots):
            assert self.rejection_sampler(logits, inputs, "the drafter's") is outcome
        else:
            assert self.sampler(logits, inputs) is outcome

    def _schedule(self):
        if self.running and self.chance.random() < 0.15:
            preempted = self.running.pop(self.chance.choice(sorted(self.running)))
            if self.chance.random() < 0.3:
                self.events["dropped"] += sum(map(len, preempted.in_flight))
                preempted.in_flight.clear()
            self.waiting.insert(self.chance.randint(0, len(self.waiting)), preempted)
            self.events["preemptions"] += 1
        if self.chance.random() < 0.05:
            self.waiting.insert(0, Request(OTHER, toy.encode("|x"), SamplingParams(max_tokens=2)))
        for request in [each for each in self.waiting if not each.in_flight]:
            if free := sorted(set(range(self.states.max_num_reqs)) - set(self.running)):
                self.waiting.remove(request)
                self._admit(self.chance.choice(free), request)

    def _admit(self, slot, request):
        self.running[slot] = request
        request.computed, request.prefill_len = 0, len(request.prompt) + len(request.output)
        self.states.prompt_len.np[slot] = len(request.prompt)
        self.states.prefill_len.np[slot] = request.prefill_len
        for processor in self.processors:
            processor.add_request(slot, request.params)


def install(monkeypatch, version="0.35.0"):
    runner = "vllm.v1.worker.gpu"
    modules = {
        "vllm": {"__version__": version},
        "vllm.exceptions": {"VLLMValidationError": VLLMValidationError},
        "vllm.inputs": {"tokens_input": lambda ids: {"prompt_token_ids": ids}},
        "vllm.sampling_params": {"RequestOutputKind": Namespace(FINAL_ONLY=2)},
        "vllm.tokenizers": {"cached_tokenizer_from_config": lambda config: toy.tokenizer()},
        f"{runner}.input_batch": {"InputBatch": InputBatch},
        f"{runner}.sample.logits_processor": {"LogitsProcessor": object},
        f"{runner}.sample.output": {"SamplerOutput": SamplerOutput},
        f"{runner}.sample.sampler": {"Sampler": Sampler},
        f"{runner}.spec_decode.rejection_sampler": {"RejectionSampler": RejectionSampler},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, Namespace(**contents))
    # The module is made anew on the stand-in, and forgotten with it.
    worker = "stepdiv.hosts.vllm_worker"
    monkeypatch.setitem(sys.modules, worker, None)
    del sys.modules[worker]
    importlib.import_module(worker)
