"""Loads a transformers model by its name, and has it generate."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from stepdiv.core.scoring import evaluating

DTYPES = ("auto", "float32", "bfloat16", "float16")


def check_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {DTYPES}, got {name!r}")
    return name


def choose_device(name: str | None) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(name or found)
    except RuntimeError:
        device = None
    counts = {found.type: torch.accelerator.device_count(), "cpu": 1}
    if device is None or (device.index or 0) >= counts.get(device.type, 0):
        raise ValueError(f"there is no device {name!r} here; `stepdiv doctor` lists them")
    return device


def load_model(
    name: str, device: str | None = None, dtype: str = "auto", *, images: bool = False
) -> tuple[Any, Any]:
    """With `images`, a model that can see comes whole, with its processor for a tokenizer."""
    place = choose_device(device)
    if check_dtype(dtype) == "auto" and place.type == "cpu":
        dtype = "float32"  # most processors multiply bfloat16 several times slower
    if place.type != "cpu" and place.index is not None:
        torch.accelerator.set_device_index(place.index)  # or every rank takes memory on the first
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name)
        kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        reader: Any = AutoTokenizer
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            if images or type(config) not in kind._model_mapping:
                kind = transformers.AutoModelForImageTextToText
            reader = transformers.AutoProcessor if images else reader
        tokenizer = reader.from_pretrained(name)
        return kind.from_pretrained(name, dtype=dtype).to(place), tokenizer
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load the model {name!r}: {error}") from None


def generate(
    model: Any, tokenizer: Any, prompts: Sequence[Sequence[int]], seed: int, **options: Any
) -> torch.Tensor:
    """The new tokens of a batch of prompts. The caller's random state is left as it was."""
    device, seq2seq = model.device, model.config.is_encoder_decoder
    side, pad = (
        "right" if seq2seq else "left",
        tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
    )
    rows = [torch.tensor(ids, device=device) for ids in prompts]
    ids = pad_sequence(rows, True, pad, side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
    inputs = {"input_ids": ids, "attention_mask": mask, "pad_token_id": pad, "num_beams": 1}
    devices = [] if device.type == "cpu" else [device]
    with evaluating(model), torch.random.fork_rng(devices, device_type=device.type):
        torch.manual_seed(seed)  # transformers draws a whole batch from one generator
        return model.generate(**inputs | options)[:, 0 if seq2seq else ids.shape[1] :]
