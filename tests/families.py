"""Tokenizers with each family's real thinking markers, and a model that writes what it is told."""

import functools
from pathlib import Path

import tiny
import torch
import toy
import trl
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from stepdiv.core.answers.markers import TAG

TEMPLATES = {
    path.stem: path.read_text("utf-8")
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}
# Each one's markers, and whether their tags are special tokens, ordinary ones, or several.
FAMILIES = {
    "Qwen3": ("<think>", "</think>", "added"),
    "several tokens": ("<think>", "</think>", None),
    "special": ("<think>", "</think>", "special"),
    "Mistral": ("[THINK]", "[/THINK]", "special"),
    "Gemma 4": ("<|channel>thought\n", "<channel|>", "special"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "special",
    ),
}


def with_tags(tags, kind="special", template=tiny.TEMPLATE):
    core = toy.tokenizer().backend_tokenizer
    fresh = Tokenizer(core.model)
    fresh.pre_tokenizer, fresh.decoder = core.pre_tokenizer, core.decoder
    made = PreTrainedTokenizerFast(
        tokenizer_object=fresh, eos_token="<eos>", pad_token="<pad>", bos_token="<bos>"
    )
    made.add_tokens(sorted(set(tags)) if kind else [], special_tokens=kind == "special")
    made.chat_template = template
    return made


@functools.cache
def of_family(name):
    *markers, kind = FAMILIES[name]
    return with_tags(TAG.findall("".join(markers)), kind)


@functools.cache
def of_template(name):
    return with_tags(TAG.findall(TEMPLATES[name]), template=TEMPLATES[name])


@functools.cache
def model():
    return tiny.model(vocab_size=420, max_position_embeddings=8192)


def writing(tokenizer, prompt, text):
    """The arguments with which `generate` writes `text`, and no end token."""
    start, ids = tokenizer.encode(prompt), tokenizer.encode(text)
    return {
        "input_ids": torch.tensor([start]),
        "max_new_tokens": len(ids),
        "eos_token_id": tokenizer.eos_token_id,
        "prefix_allowed_tokens_fn": lambda _, seen: [ids[len(seen) - len(start)]],
    }
