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
from stepdiv.core.scoring.comparing_reader import ComparingReader
from stepdiv.core.scoring.model_reader import ModelReader
from stepdiv.core.scoring.offloading import input_device, weight_samples
from stepdiv.core.scoring.prefill import cache_argument, prefill, shares_prefixes
from stepdiv.core.scoring.reference_folder import SavingReader, StoredReader
from stepdiv.core.scoring.sharing import evaluating
from stepdiv.core.scoring.split_model import check_fits, context_length, output_layer
from stepdiv.core.scoring.splitting import split_steps
from stepdiv.core.scoring.teacher_forcing import teacher_force
from stepdiv.core.scoring.tokenization import Tokenized, tokenize
from stepdiv.core.scoring.vocabularies import check_same_vocabulary, text_of_ids

__all__ = [
    "ComparingReader",
    "ModelReader",
    "SavingReader",
    "StoredReader",
    "Tokenized",
    "cache_argument",
    "check_fits",
    "check_same_vocabulary",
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
    "text_of_ids",
    "tokenize",
    "weight_samples",
]
