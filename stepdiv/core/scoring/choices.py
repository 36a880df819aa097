"""Closed questions: how a model's probability is shared among the choices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.scoring.chat import encode_chat
from stepdiv.core.scoring.likelihoods import Continuation, log_likelihoods
from stepdiv.core.scoring.teacher_forcing import decoder_prefix
from stepdiv.core.scoring.tree_attention import Ids, shared_length


def _spellings(
    model: Any, tokenizer: Any, text: str, ids: Ids, choices: Sequence[str]
) -> dict[Continuation, int]:
    """Each choice with and without a space before it, as the tokens that it would be there."""
    source, text = (ids, "") if model.config.is_encoder_decoder else ((), text)
    texts = [text, *(text + space + choice for choice in choices for space in ("", " "))]
    alone, *wholes = map(tuple, (encode_chat(tokenizer, text) for text in texts))
    # A choice may merge with the question's last token, so all are scored from before that.
    shared = shared_length([alone, *wholes])
    start = tuple(decoder_prefix(model, ids[: len(ids) - len(alone) + shared]))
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
    questions: Sequence[tuple[str, Ids]],
    choices: Sequence[str],
    batch_tokens: int,
    processed: Mapping[str, Tensor] | None = None,
) -> list[NDArray[np.float64]]:
    """
    For each question, the choices' probabilities given that one of them is said.

    A question is its text and its tokens. It must not end in a space, which belongs to the choice.
    """
    spelled = [_spellings(model, tokenizer, *question, choices) for question in questions]
    flat = [each for own in spelled for each in own]
    logs = iter(log_likelihoods(model, flat, batch_tokens, processed))
    with np.errstate(invalid="ignore"):  # broken logits give NaN
        return [_shares(own, np.fromiter(logs, float, len(own))) for own in spelled]
