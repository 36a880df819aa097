"""Changes to a step or an image that keep its meaning."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepdiv._extras import optional
from stepdiv.core.answers import NUMBER
from stepdiv.estimators.estimator import as_model
from stepdiv.estimators.models.case import assistant, user
from stepdiv.estimators.models.language_model import LanguageModel, Prompt
from stepdiv.hosts.client import Missing

_EXAMPLE = "She buys 4 boxes, so she has 4 * 6 = 24 pens in total."
REWRITES = {
    "synonyms": (
        "Replace some words with synonyms.",
        "She purchases 4 cartons, so she owns 4 * 6 = 24 pens altogether.",
    ),
    "syntax": (
        "Change the structure of the sentences, such as their order or voice.",
        "In total she has 4 * 6 = 24 pens, since 4 boxes are bought by her.",
    ),
}
IMAGE_CHANGES = ("noise", "inversion", "scale", "rotation")

_TERM = r"[(\[]*[-−]?[$€£]?(?:\d[\w,]*(?:\.\d+)?|\.\d+|(?<![\w'])[A-Za-z](?![\w']))[%!²³]?[)\]]*"
_FORMULA = re.compile(
    r"\$\$.+?\$\$|\\\(.+?\\\)|\\\[.+?\\\]|\$(?!\s)[^$\n]*[^$\s]\$(?!\d)|\\[a-z]+(?:\{[^{}]*\})*"
    r"|\b(?:sin|cos|tan|log|ln|exp|sqrt)\b|[√π∞±¼-¾⅐-⅞]"
    rf"|{_TERM}(?:\s*(?:[-−+*/×÷·^=<>≤≥≠≈]+|x(?= \d))\s*{_TERM})+|[+*/×÷^=<>≤≥≠≈%]",
    re.DOTALL,
)
_NUMBER_WORD = re.compile(
    r"\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]{3,5}teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion|dozen|half|third"
    r"|quarter|(?:four|fif|six|seven|eigh|nin|ten)th|twice|double|triple)s?\b"
)


def _mathematics(text: str) -> Counter[str]:
    text = re.sub(r"\*\*(?=[^\W\d])|(?<=[^\W\d])\*\*|(?<=:)\*\*", "", text)  # Markdown's bold
    formulas = (re.sub(r"\s", "", formula) for formula in _FORMULA.findall(text))
    return Counter([*NUMBER.findall(text), *_NUMBER_WORD.findall(text.lower()), *formulas])


def _accepted(step: str, reply: str | Missing, in_order: bool) -> str | Missing:
    if isinstance(reply, Missing):
        return reply
    if reply.casefold().split() == step.casefold().split():
        return Missing("nothing was changed")
    moved = in_order and NUMBER.findall(reply) != NUMBER.findall(step)
    if moved or _mathematics(reply) != _mathematics(step):
        return Missing("a number or a formula was changed")
    if not 0.5 <= len(reply.strip()) / max(len(step.strip()), 1) <= 2:
        return Missing("it is not a rewrite, by its length")
    return reply.strip()


def rewrite(model: LanguageModel, steps: Sequence[str], kind: str) -> list[str | Missing]:
    """
    Each step rewritten by the model, with "synonyms" or another "syntax". A rewrite is rejected,
    and is `Missing`, if a number, a number word or a formula changed, if "synonyms" changed the
    order of the numbers, if nothing changed, or if it is under half or over twice as long.
    """
    if kind not in REWRITES:
        raise ValueError(f"kind must be one of {list(REWRITES)}, got {kind!r}")
    if isinstance(steps, str):
        raise TypeError("steps must be a list; for one, pass [step]")
    how, example = REWRITES[kind]
    order = f"{how} Keep the meaning, and every number and formula. Reply with the new text alone."
    shown = [user(f"{order}\n\n{_EXAMPLE}"), assistant(example)]
    prompts = [Prompt([*shown, user(f"{order}\n\n{step.strip()}")]) for step in steps]
    # Half a token a character is ample, and a power of two lets steps share batches.
    rooms = np.array([1 << max(5, (len(step) // 2).bit_length()) for step in steps], int)
    replies: dict[int, str | Missing] = {}
    for room in np.unique(rooms).tolist():
        which = np.flatnonzero(rooms == room).tolist()
        made = as_model(model).write([prompts[i] for i in which], room)
        replies |= dict(zip(which, made, strict=True))
    return [_accepted(step, replies[i], kind == "synonyms") for i, step in enumerate(steps)]


def perturb_image(image: Any, kind: str, seed: int = 0) -> Any:
    """
    A PIL image with "noise" (Gaussian, σ = 12 of 255), an "inversion" of its colours, another
    "scale" (by 0.75) or a "rotation" (by 10° either way, with nothing cut off).
    """
    pil, random = optional("PIL.Image", "judge"), np.random.default_rng(seed)
    image = image.convert("RGB")
    pixels = np.asarray(image)
    if kind == "noise":
        return pil.fromarray(random.normal(pixels, 12).round().clip(0, 255).astype(np.uint8))
    if kind == "inversion":
        return pil.fromarray(255 - pixels)
    if kind == "scale":
        return image.resize([max(1, round(0.75 * side)) for side in image.size])
    if kind == "rotation":
        angle = random.choice([-10, 10])
        return image.rotate(angle, pil.Resampling.BICUBIC, expand=True, fillcolor="white")
    raise ValueError(f"kind must be one of {list(IMAGE_CHANGES)}, got {kind!r}")
