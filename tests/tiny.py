"""Random-weight models over the toy tokenizer, and a model whose replies are scripted."""

import copy
import functools

import torch
import toy
import transformers

from stepdiv.estimators import LocalModel
from stepdiv.estimators.models.language_model import LanguageModel

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a>{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}


@functools.cache
def tokenizer():
    made = copy.deepcopy(toy.tokenizer())
    made.chat_template = TEMPLATE
    return made


def config(kind="llama", **more):
    ids = {"eos_token_id": tokenizer().eos_token_id, "pad_token_id": tokenizer().pad_token_id}
    ids |= {"vocab_size": 300, "bos_token_id": None}
    if kind == "t5":
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 2, "num_heads": 2}
        return transformers.T5Config(**ids, **sizes, decoder_start_token_id=0)
    return transformers.AutoConfig.for_model(kind, **ids | SIZES | more)


def model(kind="llama", seed=0, **more):
    torch.manual_seed(seed)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config(kind, **more)).eval()


def counted():
    """Its weights come from no random generator, so they are the same everywhere."""
    made = model()
    for i, weights in enumerate(made.parameters()):
        values = (torch.arange(weights.numel()) ** 2 * (i + 3) % 101 - 50) / 128
        weights.data = values.view_as(weights)
    return made


def local(kind="llama", seed=0, cache=None, **more):
    return LocalModel(model(kind, seed, **more), tokenizer(), cache=cache)


class Scripted(LanguageModel):
    """Each function takes a `Prompt`. All that was asked is kept in `asked`."""

    def __init__(self, write=None, choose=None, cache=None):
        super().__init__("scripted", "scripted", cache)
        self.writer, self.chooser, self.asked = write, choose, []

    def _write(self, prompts, max_new_tokens, temperature):
        for i, prompt in enumerate(prompts):
            self.asked.append(prompt)
            yield {i: self.writer(prompt)}

    def _choose(self, prompts, choices):
        self.asked += prompts
        found = map(self.chooser, prompts)
        yield dict(enumerate([p, 1 - p] if isinstance(p, float) else p for p in found))


def said(prompt):
    return "\n".join(message["content"] for message in prompt.messages)
