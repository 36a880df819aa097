"""Closed questions: how a model's probability is shared among the choices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.scoring.likelihoods import Continuation, Ids, log_likelihoods, shared_length


class Question(NamedTuple):
    text: str
    """What the choice follows. It must not end in a space, which belongs to the choice."""
    ids: Ids
    """Its tokens."""


def as_choices(choices: Sequence[str]) -> list[str]:
    listed = [] if isinstance(choices, str) else [choice.strip() for choice in choices]
    if len(listed) < 2 or not all(listed) or len(set(listed)) < len(listed):
        raise ValueError(f"choices must be two or more different words, got {choices!r}")
    return listed


def _spellings(
    model: Any, tokenizer: Any, question: Question, choices: Sequence[str]
) -> dict[Continuation, int]:
    """Each choice with and without a space before it, as the tokens that it would be there."""
    text = "" if model.config.is_encoder_decoder else question.text
    texts = [text, *(text + space + choice for choice in choices for space in ("", " "))]
    alone, *wholes = map(tuple, tokenizer(texts, add_special_tokens=False)["input_ids"])
    # A choice may merge with the question's last token, so all are scored from before that.
    shared = shared_length([alone, *wholes])
    source: Ids = ()
    start = question.ids[: len(question.ids) - len(alone) + shared]
    if model.config.is_encoder_decoder:
        source, start = question.ids, (model.generation_config.decoder_start_token_id,)
    spellings: dict[Continuation, int] = {}
    for i, whole in enumerate(wholes):
        spelled = Continuation(source, start + whole[shared:], len(whole) - shared)
        if not spelled.scored or spellings.setdefault(spelled, i // 2) != i // 2:
            raise ValueError(f"the tokenizer cannot tell the choice {choices[i // 2]!r} apart")
    return spellings


def _shares(spellings: dict[Continuation, int], logs: NDArray[np.float64]) -> NDArray[np.float64]:
    own: dict[Ids, float] = {}
    pairs = zip(spellings, np.exp(logs - logs.max()), strict=True)
    for (_, ids, _), p in sorted(pairs, key=lambda pair: -len(pair[0].ids)):
        # "1" is how "10" begins, and must not be credited with it.
        own[ids] = max(p - sum(q for longer, q in own.items() if longer[: len(ids)] == ids), 0)
    totals = np.bincount(list(spellings.values()), [own[each.ids] for each in spellings])
    return totals / totals.sum()


def choice_probabilities(
    model: Any,
    tokenizer: Any,
    questions: Sequence[Question],
    choices: Sequence[str],
    batch_tokens: int,
    processed: Mapping[str, Tensor] | None = None,
) -> list[NDArray[np.float64]]:
    """For each question, the choices' probabilities given that one of them is said."""
    spelled = [_spellings(model, tokenizer, question, choices) for question in questions]
    flat = [each for own in spelled for each in own]
    logs = log_likelihoods(model, flat, batch_tokens, processed).split([*map(len, spelled)])
    with np.errstate(invalid="ignore"):  # broken logits give NaN
        return [_shares(own, each.numpy()) for own, each in zip(spelled, logs, strict=True)]
