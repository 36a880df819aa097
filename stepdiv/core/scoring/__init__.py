"""
Teacher forcing: one forward pass over text that exists, and what can be read from it.

transformers takes seconds to import, so only the functions that need it import it.
"""

from stepdiv.core.scoring.chat import (
    content_of,
    encode_chat,
    encode_prompt,
    is_chat_model,
    render_chat,
    skip_thinking,
)
from stepdiv.core.scoring.choices import choice_probabilities
from stepdiv.core.scoring.offloading import input_device
from stepdiv.core.scoring.prefill import cache_argument, prefill, shares_prefixes
from stepdiv.core.scoring.sharing import evaluating
from stepdiv.core.scoring.split_model import check_fits, context_length, output_layer
from stepdiv.core.scoring.splitting import split_steps
from stepdiv.core.scoring.teacher_forcing import teacher_force
from stepdiv.core.scoring.tokenization import tokenize

__all__ = [
    "cache_argument",
    "check_fits",
    "choice_probabilities",
    "content_of",
    "context_length",
    "encode_chat",
    "encode_prompt",
    "evaluating",
    "input_device",
    "is_chat_model",
    "output_layer",
    "prefill",
    "render_chat",
    "shares_prefixes",
    "skip_thinking",
    "split_steps",
    "teacher_force",
    "tokenize",
]
