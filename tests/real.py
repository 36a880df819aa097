"""Real models, loaded once, and the comparison of traces with `output_logits=True`."""

import functools

import torch
import toy
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ORACLE = {"return_dict_in_generate": True, "output_logits": True}
PROMPTS = ["Shopping list:\n1. Eggs\n2.", "One\nTwo\nThree\nFour\nFive\nSix\n"]


@functools.cache
def load(name=SMOL):
    kind = AutoModelForSeq2SeqLM if name == T5 else AutoModelForCausalLM
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if name == T5 else "left")
    return kind.from_pretrained(name, dtype=torch.float32).to(DEVICE), tokenizer


def inputs(prompts=PROMPTS, name=SMOL):
    return load(name)[1](prompts, return_tensors="pt", padding=True).to(DEVICE)


def assert_match(traces, output, tokenizer, lengths=None):
    logits = torch.stack(output.logits, 1)
    generated = output.sequences[:, -logits.shape[1] :].tolist()
    assert [trace.n_tokens for trace in traces] == (lengths or [len(row) for row in generated])
    for trace, ids, own in zip(traces, generated, logits, strict=True):
        assert trace.token_ids.tolist() == ids[: trace.n_tokens]
        assert trace.text == tokenizer.decode(ids[: trace.n_tokens], skip_special_tokens=True)
        toy.assert_numbers(trace, own[: trace.n_tokens])
