"""The settings that say how a response was asked for. A host that cannot see one leaves it out."""

import hashlib
import re
from collections.abc import Mapping

OF_THE_REQUEST = ("sampling", "prompt", "instruction", "earlier_turns", "options")
"""They change which responses are written, and not what their numbers mean."""

QUESTION_START = "question_start"
"""Where the user's last message begins in a trace's prompt, which has lost its special tokens."""

MEDIA = ("media", "image", "images", "image_url", "image_path", "audio", "video")
"""The columns of meta that hold, or name, what a model was shown beside its prompt's text."""

_PENALTIES = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
}
_SAMPLERS = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "typical_p": 1}
SAMPLING_OPTIONS = (*_SAMPLERS, *_PENALTIES)

# Many templates and system prompts state the day, and sometimes the time.
_NOW = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.]+)?|\d\d? [A-Z][a-z]{2,8} \d{4}|[A-Z][a-z]{2,8} \d\d?, \d{4}"
)


def sampling_setting(options: Mapping[str, object]) -> dict[str, float]:
    """The options that have an effect, alike for every host. Greedy search is temperature 0."""
    given = {name: x for name, x in options.items() if isinstance(x, int | float)}
    if given.get("top_k", 0) < 0:  # which also means all
        del given["top_k"]
    neutral = _PENALTIES | ({"temperature": 1} if given.get("temperature") == 0 else _SAMPLERS)
    return {name: float(given[name]) for name, x in neutral.items() if given.get(name, x) != x}


def without_dates(text: str) -> str:
    return _NOW.sub("", text)


def prompt_setting(*parts: str) -> str:
    """A checksum of the text that stands around every question, without its dates."""
    text = without_dates("\0".join(parts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
