"""
Confidences and a gate's threshold, as the page writes them.

The page's filters compare what is written. So the digits must tell the least confident traces
apart, and put every trace on the side of the threshold where the gate put it.
"""

import math
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Decimal

import numpy as np

from stepdiv.core.trace import Floats
from stepdiv.toolkit.predict.confidence import Confidence

_FEWEST_DIGITS, _FLOAT32_DIGITS, _FLOAT64_DIGITS = 3, 7, 17
_FIRST_ROWS, _MOSTLY = 20, 0.75
"""Of so many of the lowest values, this share must look different."""
_UNBOUNDED = 1e300


def _rounded(value: float, digits: int, rounding: str = ROUND_HALF_EVEN) -> Decimal:
    """To significant digits. A count such as a length keeps all of its own."""
    exact = Decimal(repr(float(value)))
    if exact == exact.to_integral_value() and abs(exact) < 10**9:
        return Decimal(int(exact))
    if 0 <= exact.adjusted() < 9:
        digits = max(digits, exact.adjusted() + 1)
    return exact.quantize(Decimal(1).scaleb(exact.adjusted() + 1 - digits), rounding)


def _text(number: Decimal) -> str:
    is_plain = not number or -4 < number.adjusted() < 9
    return format(number, "f" if is_plain else "e").replace("-", "−")


def _digits_to_tell_apart(values: Floats) -> int:
    lowest = np.unique(values)[:_FIRST_ROWS]
    for digits in range(_FEWEST_DIGITS, _FLOAT32_DIGITS):
        if len({_rounded(x, digits) for x in lowest}) >= _MOSTLY * len(lowest):
            return digits
    return _FLOAT32_DIGITS


def _digits(confidence: Confidence) -> int:
    values = confidence.values[np.isfinite(confidence.values)]
    fewest = _digits_to_tell_apart(values)
    if confidence.gate is None or abs(threshold := confidence.gate.threshold_) > _UNBOUNDED:
        return fewest
    rejected, accepted = np.sort(values[values < threshold]), np.sort(values[values >= threshold])
    for digits in range(fewest, _FLOAT64_DIGITS):
        written = _rounded(threshold, digits, ROUND_CEILING)
        below = all(_rounded(x, digits) < written for x in rejected[-1:])
        if below and all(_rounded(x, digits) >= written for x in accepted[:1]):
            return digits
    return _FLOAT64_DIGITS


def confidence_texts(confidence: Confidence) -> list[str | None]:
    digits = _digits(confidence)
    return [_text(_rounded(x, digits)) if math.isfinite(x) else None for x in confidence.values]


def threshold_text(confidence: Confidence) -> str:
    """Rounded up, since a threshold may lie just above a rejected trace's confidence."""
    if abs(threshold := confidence.gate.threshold_) > _UNBOUNDED:
        return "none"
    return _text(_rounded(threshold, _digits(confidence), ROUND_CEILING))
