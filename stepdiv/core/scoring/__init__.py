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
from stepdiv.core.scoring.chat import encode_prompt, render_chat
from stepdiv.core.scoring.choices import choice_probabilities
from stepdiv.core.scoring.split_model import check_fits, context_length, evaluating, output_layer
from stepdiv.core.scoring.splitting import split_steps
from stepdiv.core.scoring.teacher_forcing import teacher_force
from stepdiv.core.scoring.tokenization import tokenize

__all__ = [
    "CURRENCIES",
    "NUMBER",
    "after_thinking",
    "as_number",
    "boxed",
    "check_fits",
    "choice_probabilities",
    "context_length",
    "encode_prompt",
    "evaluating",
    "final_expression",
    "final_option",
    "final_words",
    "output_layer",
    "render_chat",
    "split_steps",
    "teacher_force",
    "tokenize",
]
