"""Loads a model and its tokenizer by name or from a folder."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

DTYPES = ("auto", "float32", "bfloat16", "float16")


def check_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {DTYPES}, got {name!r}")
    return name


def _device(name: str | None) -> torch.device:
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
    place = _device(device)
    if check_dtype(dtype) == "auto" and place.type == "cpu":
        dtype = "float32"  # most processors multiply bfloat16 several times slower
    if place.type != "cpu" and place.index is not None:
        torch.accelerator.set_device_index(place.index)  # or every rank takes memory on the first
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name)
        kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        reader: Any = AutoTokenizer
        if images and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            kind, reader = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        tokenizer = reader.from_pretrained(name)
        return kind.from_pretrained(name, dtype=dtype).to(place), tokenizer
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load the model {name!r}: {error}") from None
