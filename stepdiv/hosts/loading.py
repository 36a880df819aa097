"""Loads a transformers model by its name, and has it generate."""

import functools
import json
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from stepdiv._extras import optional
from stepdiv.core.scoring import evaluating, input_device
from stepdiv.hosts.model_names import check_name, gguf_parts
from stepdiv.hosts.placement import DeviceMap, check_device_map, choose_device, computes_on_cpu

DTYPES = ("auto", "float32", "bfloat16", "float16")


def check_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {DTYPES}, got {name!r}")
    return name


def from_pretrained(
    kind: Any, name: str, device: str | None, device_map: DeviceMap | None, **options: Any
) -> tuple[Any, list[str]]:
    """The model in its place, and the names of the weights that its files lack."""
    check_device_map(device_map, device)
    load = functools.partial(kind.from_pretrained, name, output_loading_info=True)
    if device_map is None:
        place = choose_device(device)
        if place.type != "cpu" and place.index is not None:
            torch.accelerator.set_device_index(place.index)  # or each rank takes memory on GPU 0
        model, report = load(**options)
        model = model.to(place)
    else:
        optional("accelerate", "gpu")
        # For weights on disk that cannot be read from the model's own files, such as experts'.
        folder = tempfile.TemporaryDirectory(prefix="stepdiv-offload-")
        model, report = load(device_map=device_map, **{"offload_folder": folder.name} | options)
        weakref.finalize(model, folder.cleanup)
    return model, sorted(report["missing_keys"])


@contextmanager
def _located(name: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Where a model's weights are, where its config is, and the options that read both."""
    check_name(name)
    transformers.logging.disable_progress_bar()
    source, file = gguf_parts(name)
    try:
        if file:
            optional("gguf", "compare"), optional("accelerate", "compare")
            yield source, source, {"gguf_file": file}
        elif adapter := transformers.utils.find_adapter_config_file(source):
            optional("peft", "compare")
            yield source, json.loads(Path(adapter).read_bytes())["base_model_name_or_path"], {}
        else:
            yield source, source, {}
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load the model {name!r}: {error}") from None


def load_tokenizer(name: str, kind: Any = AutoTokenizer) -> Any:
    """An adapter that has none takes its base's."""
    with _located(name) as (source, base, options):
        own = source == base or transformers.utils.has_file(source, "tokenizer_config.json")
        return kind.from_pretrained(source if own else base, **options)


def load_model(
    name: str,
    device: str | None = None,
    dtype: str = "auto",
    device_map: DeviceMap | None = None,
    *,
    images: bool = False,
) -> tuple[Any, Any]:
    """With `images`, a model that can see comes whole, with its processor for a tokenizer."""
    check_device_map(device_map, device)
    if computes_on_cpu(device, device_map) and dtype == "auto":
        dtype = "float32"  # most processors multiply bfloat16 several times slower
    check_dtype(dtype)
    with _located(name) as (source, base, options):
        config = AutoConfig.from_pretrained(base, **options)
        kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        reader: Any = AutoTokenizer
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            if images or type(config) not in kind._model_mapping:
                kind = transformers.AutoModelForImageTextToText
            reader = transformers.AutoProcessor if images else reader
    tokenizer = load_tokenizer(name, reader)
    with _located(name):
        options |= {"config": config} if options else {}  # a GGUF file is slow to read
        return from_pretrained(kind, source, device, device_map, dtype=dtype, **options)[
            0
        ], tokenizer


def generate(
    model: Any, tokenizer: Any, prompts: Sequence[Sequence[int]], seed: int, **options: Any
) -> torch.Tensor:
    """The new tokens of a batch of prompts. The caller's random state is left as it was."""
    device, seq2seq = input_device(model), model.config.is_encoder_decoder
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
