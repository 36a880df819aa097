"""
Starts the real vLLM for test_vllm_engine.py, in a process of its own:

    run_vllm.py JOB FOLDER [ENGINE ARGUMENTS AS JSON]
"""

import dataclasses
import functools
import itertools
import json
import os
import re
import sys
from pathlib import Path

import stepdiv

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_ARGUMENTS = json.loads(os.environ.get("STEPDIV_VLLM_ARGUMENTS", "{}"))
SMALL = {"dtype": "float32", "enforce_eager": True, "max_model_len": 96, "max_num_seqs": 4}
OPTIONS = {"confidence_k": 20, "token_classes": ["numbers"]}

LIST = "Here is what to buy for the party on Saturday, one thing a line.\n1. Eggs\n2. Milk\n3."
COUNT = "We count the days of the holiday in words, each on its own line.\nOne\nTwo\nThree\nFour\n"
CHAT = [{"role": "user", "content": "Answer in one word: what colour is grass?"}]
# It goes on as it began, so drafts are accepted, and each kind of end falls among them.
ECHO = "red fox\nblue owl\ngreen cat\n" * 3 + "red"
GREEDY = {"temperature": 0, "max_tokens": 14}
REQUESTS = {
    "greedy": (LIST, GREEDY),
    "penalised": (COUNT, GREEDY | {"repetition_penalty": 1.1}),
    "stop string": (ECHO, GREEDY | {"stop": ["e o", "Here is a whole sentence to stop at."]}),
    "stop token": (ECHO, GREEDY | {"stop_token_ids": [2644]}),  # " cat"
    "limit": (ECHO, GREEDY | {"max_tokens": 7}),
    "end token": (CHAT, GREEDY | {"max_tokens": 30}),
    "single": (COUNT, GREEDY | {"max_tokens": 1}),
}


def counter(llm, name):
    return sum(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")


def drop_what_is_in_flight(llm, after):
    """As a trainer does when it changes the weights."""
    step, steps = llm.llm_engine.step, itertools.count()

    def dropping():
        if next(steps) == after:
            assert llm.reset_prefix_cache(reset_running_requests=True)
        return step()

    llm.llm_engine.step = dropping


def crowded(folder, **given):
    """Room for fewer tokens than a batch needs, and prompts of two or three chunks."""
    from vllm import LLM, SamplingParams

    from stepdiv.vllm import engine_arguments, generate

    scarce = {"block_size": 32, "num_gpu_blocks_override": 7, "max_num_batched_tokens": 24}
    arguments = SMALL | scarce | {"enable_prefix_caching": False, "disable_log_stats": False}
    llm = LLM(SMOL, **arguments | OWN_ARGUMENTS | given, **engine_arguments(**OPTIONS))
    facts = {"in flight": llm.llm_engine.vllm_config.max_concurrent_batches}
    params = [SamplingParams(**options) for _, options in REQUESTS.values()]
    drop_what_is_in_flight(llm, after=8)
    traces = generate(llm, [prompt for prompt, _ in REQUESTS.values()], params)
    for trace, name in zip(traces, REQUESTS, strict=True):
        trace.meta["name"] = name

    llm.sleep(level=0)
    try:
        generate(llm, [LIST])
    except RuntimeError as error:
        facts["asleep"] = str(error)
    llm.wake_up()

    sampled = SamplingParams(temperature=0.8, max_tokens=8, n=2, seed=1)
    (plain,) = llm.generate(LIST, sampled, use_tqdm=False)
    facts["untraced samples"] = [list(output.token_ids) for output in plain.outputs]
    traces += generate(llm, [LIST], sampled)

    steps, long = [], SamplingParams(temperature=0, max_tokens=48)

    def on_step(step):
        steps.append(dataclasses.asdict(step))
        return stepdiv.STOP if step.index == 1 else None

    traces += generate(llm, [COUNT], long, on_step=on_step)
    traces += generate(llm, [COUNT], long, cut=stepdiv.ConfidenceCut(1000, window=3))
    for name in (
        "num_preemptions",
        "spec_decode_num_draft_tokens",
        "spec_decode_num_accepted_tokens",
    ):
        facts[name] = counter(llm, name)
    stepdiv.save(traces, folder / "traces")
    (folder / "facts.json").write_text(json.dumps(facts | {"steps": steps}))


def data_parallel(folder):
    """Under torchrun. One rank has more to do than the other, and more than it has rows for."""
    from vllm import LLM, SamplingParams

    from stepdiv.vllm import engine_arguments, generate

    ranks = {"distributed_executor_backend": "external_launcher", "data_parallel_size": 2}
    llm = LLM(SMOL, **SMALL | OWN_ARGUMENTS | ranks, **engine_arguments(max_rows=1, **OPTIONS))
    rank = int(os.environ["RANK"])
    traces = generate(llm, [LIST, COUNT][rank:], SamplingParams(temperature=0, max_tokens=5))
    stepdiv.save(traces, folder / f"rank{rank}")


def manual(folder):
    import vllm

    vllm.LLM = functools.partial(vllm.LLM, **SMALL | OWN_ARGUMENTS)
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    names = {}
    exec(re.findall(r"```py\n(.*?)```", page, re.S)[0], names)  # the second is the server's
    stepdiv.save(names["traces"], folder / "traces")


if __name__ == "__main__":
    job, folder, *arguments = sys.argv[1:]
    globals()[job](Path(folder), **json.loads(arguments[0]) if arguments else {})
