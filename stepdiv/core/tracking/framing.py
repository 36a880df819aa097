"""Finds, in a prompt's tokens, the system prompt and the rest of what its chat template added."""

import bisect
import contextlib
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any

from stepdiv.core.trace.request_settings import QUESTION_START, prompt_setting
from stepdiv.core.tracking.vocabulary import Vocabulary, template_of, text_of

_MARK = "Qzx7turnQzx7"


def _turn_openers(tokenizer: Any) -> tuple[str, str] | None:
    """The text before each message of the user, and that before each of the assistant."""
    messages = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
    with contextlib.suppress(Exception):  # a template is a program, and may raise anything
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        first, assistant, user, _ = text.split(_MARK)
        pairs = zip(reversed(first), reversed(user), strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return user[len(user) - shared :].strip(), assistant.strip()
    return None


def framing_of(tokenizer: Any, vocabulary: Vocabulary, prompt: Sequence[int]) -> dict[str, Any]:
    """
    The settings "prompt", of the text before the first question and of that which opens the reply;
    "earlier_turns", of the turns before the last question; and where that question starts.

    They are left out where the prompt is not known, or where no template says how to read it.
    """
    template = template_of(tokenizer)
    if not (template and prompt):
        return {}
    if (key := ("turn openers", str(template))) not in vocabulary.derived:
        vocabulary.derived[key] = _turn_openers(tokenizer)
    if not (openers := vocabulary.derived[key]) or not all(openers):
        return {}
    (user, assistant), spelled = openers, [*map(vocabulary.spelled, prompt)]
    text = "".join(spelled)
    before, is_chat, rest = text.partition(user)
    if not is_chat:
        return {"prompt": prompt_setting()}
    # A second start token, as from tokenizing what a template wrote, is no other prompt.
    before = before.replace(tokenizer.bos_token or "", "")
    reply = rest.rpartition(assistant)[2] if assistant in rest else ""
    earlier, _, question = rest.rpartition(user)
    start = bisect.bisect([*accumulate(map(len, spelled))], len(text) - len(question))
    return {
        "prompt": prompt_setting(before.strip(), reply.strip()),
        "earlier_turns": prompt_setting(earlier) if earlier else None,
        QUESTION_START: len(text_of(tokenizer, vocabulary, prompt[:start])),
    }
