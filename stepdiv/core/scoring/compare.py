"""Two readings of the same responses: by two models, or by one after two prompts."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepdiv.core.ops.checks import whole_number
from stepdiv.core.scoring.adapters import (
    adapted_layers,
    check_not_a_changed_base,
    is_peft_model,
    tunes_prompts,
    without_adapters,
)
from stepdiv.core.scoring.chat import Prompt, encode_prompt
from stepdiv.core.scoring.comparing_reader import ComparingReader
from stepdiv.core.scoring.model_reader import ModelReader, Reader
from stepdiv.core.scoring.offloading import input_device
from stepdiv.core.scoring.reference_folder import SavingReader, StoredReader
from stepdiv.core.scoring.score import each_text, longest_first, score, tokenized
from stepdiv.core.scoring.tokenization import Response
from stepdiv.core.scoring.vocabularies import check_own_tokenizer
from stepdiv.core.trace.comparison import Comparison


def _readers(model: Any, other: Any) -> tuple[ModelReader, ModelReader]:
    """PEFT changes a base model in place, so the base has the adapter until it is turned off."""
    off = functools.partial(functools.partial, without_adapters)
    if other is None:
        if ModelReader(model).settings["adapter"] is None and not tunes_prompts(model):
            raise ValueError(
                "other is None, which means without the adapter, and model has none on"
            )
        return ModelReader(model), ModelReader(model, off(model))
    first, second = ModelReader(model), ModelReader(other)
    if model is other or set(adapted_layers(model)).isdisjoint(adapted_layers(other)):
        return first, second
    wraps = [is_peft_model(model), is_peft_model(other)]
    if wraps[0] == wraps[1]:
        raise ValueError(
            "model and other wrap the same base, so both would run the same adapter; "
            "save_reference with one adapter on, and compare that with the other"
        )
    if wraps[0]:
        return first, ModelReader(other, off(model))
    return ModelReader(model, off(other)), second


def compare(
    model: Any,
    other: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt] | None = None,
    responses: Sequence[Response] | None = None,
    *,
    other_prompts: Sequence[Prompt] | None = None,
    **options: Any,
) -> Comparison:
    """
    How far `other` departs from `model` at each token of the responses, over the whole vocabulary.

    Each model makes one pass, and the logits of only a few hundred tokens exist at a time. They are
    each model's own, after any soft cap or scale. Heads of two widths are compared on the
    tokenizer's tokens, and each perplexity is of its whole head. Different vocabularies are
    refused, as told from the tokenizer among each model's files, or else from the heads' widths.

    Args:
        model: A transformers model, whose distribution is p; or the folder of `save_reference`.
        other: The model whose distribution is q. It may be `model` itself, or on another device.
            If one of the two is a PEFT model and the other its base, the base is read with the
            adapter off. None is `model` with its adapter off. Against a reference, a base that
            PEFT has changed must be inside `with peft_model.disable_adapter():`.
        tokenizer: The one that they share.
        prompts: As for `score`, and so are `responses`. A reference has its own, or takes some
            of those.
        other_prompts: What `other` reads before each response, if not its prompt.
        **options: Those of `score`.
    """
    if isinstance(other, str | os.PathLike):
        raise TypeError(
            "other must be a loaded model; a reference can only take the place of model"
        )
    first: Reader
    if isinstance(model, str | os.PathLike):
        second = ModelReader(other)
        check_not_a_changed_base(other)
        first = stored = StoredReader(Path(model), tokenizer, input_device(other))
        if prompts is None and responses is None:
            texts: list[Any] = stored.texts()
            prompts, responses = [text.prompt for text in texts], texts
    else:
        first, second = _readers(model, other)
        check_own_tokenizer(model, tokenizer)
    check_own_tokenizer(second.model, tokenizer)
    if prompts is None or responses is None:
        raise TypeError("compare needs prompts and responses, unless a reference holds them")
    ids = None
    if other_prompts is not None:
        if len(other_prompts) != len(responses):
            raise ValueError(
                f"there are {len(other_prompts)} other_prompts for {len(responses)} texts"
            )
        template = options.get("chat_template_kwargs") or {}
        ids = each_text(
            other_prompts, responses, lambda _, x, __: encode_prompt(tokenizer, x, template)
        )
    reader = ComparingReader(first, second, tokenizer, ids, options)
    return Comparison(score(reader, tokenizer, prompts, responses, **options))


def save_reference(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    responses: Sequence[Response],
    path: str | os.PathLike[str],
    *,
    batch_size: int = 8,
    exclude: str | re.Pattern[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """
    Keep all that `compare` needs of a model in a folder: its head, and the head's input at each
    token. After an interruption, or with more texts at the end, the same call goes on.

    A reference is refused with another tokenizer, and is never continued with another model. A
    head that rounds its input cannot be stored, so give `compare` such a model itself.

    The arguments are those of `score`. Its other options are given to `compare`.
    """
    batch_size = whole_number(batch_size, "batch_size", least=1)
    if not isinstance(exclude, str | re.Pattern | None):
        raise TypeError("exclude takes a pattern here; give a pair of markers to compare")
    check_own_tokenizer(model, tokenizer)
    texts = tokenized(
        ModelReader(model), tokenizer, prompts, responses, exclude, chat_template_kwargs
    )
    if not any(text.response for text in texts):
        raise ValueError("the responses have no tokens")
    check_not_a_changed_base(model)
    reader = SavingReader(model, tokenizer, Path(path))
    reader.list_texts(texts)
    numbers = [i for i in longest_first(texts) if not reader.has(texts[i])]
    with reader.running():
        for start in range(0, len(numbers), batch_size):
            some = numbers[start : start + batch_size]
            reader.read([texts[i] for i in some], some)
