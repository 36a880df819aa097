"""
Compares formulas with math-verify. `formulas.py` runs this file as a process of its own.

It reads a JSON pair, the reference and the answer, from each line, and writes true, false or null.
"""

import json
import logging
import sys
from typing import Any

import sympy
from math_verify import parse, verify


def _values_differ(a: Any, b: Any) -> bool:
    """math-verify rounds, so that 2⁻⁹⁸ and 2⁻⁹⁹ are both 0 to it."""
    if not all(isinstance(x, sympy.Expr) and x.is_number and x.is_finite for x in (a, b)):
        return False
    if a.has(sympy.UnevaluatedExpr) or b.has(sympy.UnevaluatedExpr):  # a percentage
        return False
    tolerance = 1e-5 if a.has(sympy.Float) or b.has(sympy.Float) else 1e-30
    x, y = a.evalf(50), b.evalf(50)
    return bool(abs(x - y) > tolerance * abs(x))


def same(reference: str, answer: str) -> bool | None:
    options = {
        "parsing_timeout": None,
        "fallback_mode": "no_fallback",
        "extraction_mode": "first_match",
    }
    wanted, given = (parse(f"\\boxed{{{x}}}", **options) for x in (reference, answer))
    if not (wanted and given):
        return None
    equal = verify(wanted, given, timeout_seconds=None, allow_set_relation_comp=True)
    return equal and not _values_differ(wanted[0], given[0])


if __name__ == "__main__":
    logging.disable()
    print("null", flush=True)  # the imports are done
    for line in sys.stdin:
        print(json.dumps(same(*json.loads(line))), flush=True)
