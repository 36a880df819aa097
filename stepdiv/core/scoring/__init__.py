"""
Teacher forcing: one forward pass over text that exists, and what can be read from it.

transformers takes seconds to import, so only the functions that need it import it.
"""

from stepdiv.core.scoring.answers import (
    CURRENCIES,
    NUMBER,
    after_thinking,
    as_number,
    boxed,
    final_expression,
    final_option,
    final_words,
)
from stepdiv.core.scoring.forward import SplitModel, context_length, evaluating
from stepdiv.core.scoring.score import check_fits
from stepdiv.core.scoring.teacher_forcing import LOGITS_AT_ONCE, model_inputs
from stepdiv.core.scoring.transcripts import Transcriber

__all__ = [
    "CURRENCIES",
    "LOGITS_AT_ONCE",
    "NUMBER",
    "SplitModel",
    "Transcriber",
    "after_thinking",
    "as_number",
    "boxed",
    "check_fits",
    "context_length",
    "evaluating",
    "final_expression",
    "final_option",
    "final_words",
    "model_inputs",
]
