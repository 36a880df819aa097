"""Starts the real vLLM for test_vllm_engine.py, in a process of its own: run_vllm.py JOB FOLDER."""

import functools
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
REQUESTS = [
    (LIST, {"temperature": 0, "max_tokens": 18}),
    (COUNT, {"temperature": 0, "max_tokens": 18, "repetition_penalty": 1.1}),
    (LIST, {"temperature": 0.8, "max_tokens": 12, "n": 3, "seed": 1}),
    (LIST, {"temperature": 0, "max_tokens": 30, "stop": ["\n5"]}),
    (CHAT, {"temperature": 0, "max_tokens": 30}),
    (COUNT, {"temperature": 0, "max_tokens": 1}),
]


def crowded(folder):
    """Room for fewer tokens than a batch needs, and prompts of two or three chunks."""
    from vllm import LLM, SamplingParams

    from stepdiv.vllm import engine_arguments, generate

    scarce = {"block_size": 32, "num_gpu_blocks_override": 6, "max_num_batched_tokens": 16}
    arguments = SMALL | scarce | {"enable_prefix_caching": False, "disable_log_stats": False}
    llm = LLM(SMOL, **arguments | OWN_ARGUMENTS, **engine_arguments(**OPTIONS))
    params = [SamplingParams(**options) for _, options in REQUESTS]
    traces = generate(llm, [prompt for prompt, _ in REQUESTS], params)
    (preemptions,) = [m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions"]
    # Untraced requests still work, and draw the same samples.
    (plain,) = llm.generate(LIST, params[2], use_tqdm=False)
    traces += generate(llm, [LIST], params[0])
    traces[0].meta = {"preemptions": preemptions, "samples": [o.token_ids for o in plain.outputs]}
    stepdiv.save(traces, folder / "traces")


def manual(folder):
    import vllm

    vllm.LLM = functools.partial(vllm.LLM, **SMALL | OWN_ARGUMENTS)
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.S)), names)
    stepdiv.save(names["traces"], folder / "traces")


def speculating(folder):
    from vllm import LLM

    from stepdiv.vllm import engine_arguments

    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    LLM(SMOL, **SMALL | OWN_ARGUMENTS, **engine_arguments(), speculative_config=drafts)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
