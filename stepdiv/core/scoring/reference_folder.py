"""
A model's reading of some texts, kept on disk: the states that its head gets, and the head.

docs/formats.md describes the folder. A text's file is named after its tokens, so whoever has the
text can find it, and any number of processes can add to the folder.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.scoring.cpu_products import quick_products
from stepdiv.core.scoring.model_reader import ModelReader, Reader
from stepdiv.core.scoring.offloading import weight_checksums
from stepdiv.core.scoring.split_model import Finish, output_layer
from stepdiv.core.scoring.tokenization import Tokenized
from stepdiv.core.scoring.vocabularies import vocabulary_checksum
from stepdiv.core.trace import container
from stepdiv.core.trace.folder import MANIFEST
from stepdiv.core.trace.packing import Arrays

FORMAT_VERSION = 1
_HEAD = "head.safetensors"


def _text_arrays(text: Tokenized) -> Arrays:
    rest = {"turns": text.turns, "steps": text.steps, "contexts": text.contexts}
    return {
        "prompt": np.array(text.prompt, np.int32),
        "response": np.array(text.response, np.int32),
        "chosen": np.array(text.chosen, bool),
        "rest": np.frombuffer(json.dumps(rest, default=int).encode(), np.uint8),
    }


def _text_of(arrays: Arrays) -> Tokenized:
    rest = json.loads(arrays["rest"].tobytes())
    rest["contexts"] = {int(start): ids for start, ids in rest["contexts"].items()}
    prompt, response = arrays["prompt"].tolist(), arrays["response"].tolist()
    return Tokenized(prompt, response, arrays["chosen"], **rest)


def _checksum(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:32]


def _file_of(text: Tokenized) -> str:
    """Steps that a function finds are left out, since they are found after the text is stored."""
    steps = text.steps if text.rule == "given" else None
    parts = [text.rows(), text.chosen.tolist(), text.turns, steps]
    return f"text-{_checksum(json.dumps(parts, default=int).encode())}.safetensors"


def _stored(values: Tensor) -> np.ndarray:
    """numpy has no bfloat16, so its bits are kept as int16."""
    values = values.detach().cpu().contiguous()
    return (values.view(torch.int16) if values.dtype is torch.bfloat16 else values).numpy()


def _restored(array: np.ndarray, device: torch.device) -> Tensor:
    values = torch.from_numpy(array)
    return (values.view(torch.bfloat16) if values.dtype is torch.int16 else values).to(device)


def _read_manifest(path: Path, tokenizer: Any) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        raise ValueError(f"{path} is not a reference that save_reference wrote")
    manifest = container.read_manifest(path / MANIFEST, "reference", FORMAT_VERSION)
    with container.interpreting(path / MANIFEST):
        checksum, name = manifest["vocabulary"], manifest["tokenizer"]
    if checksum != vocabulary_checksum(tokenizer):
        raise ValueError(
            f"{path} was made with the tokenizer of {name!r}, whose vocabulary is not that of this "
            f"one, {tokenizer.name_or_path!r}"
        )
    return manifest


def _linear(arrays: Sequence[Tensor], finish: Finish, states: Tensor) -> Tensor:
    with quick_products(states.device):
        return finish(torch.nn.functional.linear(states.to(arrays[0].dtype), *arrays))


def _head_arrays(reader: ModelReader, states: Tensor) -> list[Tensor]:
    """The head's matrix and any bias, checked on these [T, H] states."""
    layer, finish = output_layer(reader.model), reader.split.finish
    plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
    if plain and not layer.weight.is_meta:
        arrays = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    else:  # quantised, adapted or offloaded, and its outputs show the matrix that it amounts to
        units = torch.eye(states.shape[-1], dtype=states.dtype, device=states.device)
        bias = layer(units[:1] * 0)
        arrays = [(layer(units) - bias).T, bias[0]]
    expected = reader.head(states)
    if finish is not None:
        arrays = [array.to(expected.device) for array in arrays]
        logits = _linear(arrays, finish, states.to(expected.device)).to(expected)
        rounding = 1e-4 + 4 * torch.finfo(arrays[0].dtype).eps * expected.abs().max().item()
        if logits.shape == expected.shape and not ((logits - expected).abs() > rounding).any():
            return arrays
    raise ValueError(
        f"the head of {type(reader.model).__name__} is more than a matrix, a scale and a cap, so "
        "it cannot be stored; pass the model itself to compare"
    )


class SavingReader(ModelReader):
    """Reads as its model does, and keeps each text's states in the folder."""

    def __init__(self, model: Any, tokenizer: Any, path: Path) -> None:
        super().__init__(model)
        self._path = path
        weights = [str(model.dtype), self.settings["adapter"], weight_checksums(model)]
        self._manifest = {
            "format": "stepdiv.reference",
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "weights": _checksum(json.dumps(weights).encode()),
            "tokenizer": tokenizer.name_or_path,
            "vocabulary": vocabulary_checksum(tokenizer),
            "end_ids": self.end_ids,
            "continues": self.continues,
        }
        if path.is_file() or any(path.glob("[!.]*")):
            earlier = _read_manifest(path, tokenizer)
            if earlier.get("weights") != self._manifest["weights"]:
                raise ValueError(f"{path} was made with another model; choose another folder")
            self._manifest = earlier
        else:
            path.mkdir(parents=True, exist_ok=True)
            self._write_manifest()

    def list_texts(self, texts: Sequence[Tokenized]) -> None:
        """Say which texts the whole reference has, so that an unfinished one shows."""
        files, earlier = [*map(_file_of, texts)], self._manifest.get("texts", [])
        if files[: len(earlier)] != earlier:
            raise ValueError(f"{self._path} was made of other texts; choose another folder")
        self._manifest["texts"] = files
        self._write_manifest()

    def has(self, text: Tokenized) -> bool:
        return (self._path / _file_of(text)).exists() and (self._path / _HEAD).exists()

    def read(self, batch: Sequence[Tokenized], numbers: Sequence[int]) -> list[Tensor]:
        states = super().read(batch, numbers)
        if not (self._path / _HEAD).exists() and len(sample := max(states, key=len)[:16]):
            matrices = map(_stored, _head_arrays(self, sample))
            arrays = dict(zip(("weight", "bias"), matrices, strict=False))
            arrays["finish"] = np.frombuffer(json.dumps(self.split.finish).encode(), np.uint8)
            container.write(self._path / _HEAD, "reference_head", FORMAT_VERSION, arrays)
        for text, own in zip(batch, states, strict=True):
            arrays = _text_arrays(text) | {"states": _stored(own)}
            container.write(self._path / _file_of(text), "reference_text", FORMAT_VERSION, arrays)
        return states

    def _write_manifest(self) -> None:
        with container.replacing(self._path / MANIFEST) as file:
            file.write(json.dumps(self._manifest, indent=2).encode() + b"\n")


class StoredReader(Reader):
    """Stands in for the model that a reference was made with."""

    def __init__(self, path: Path, tokenizer: Any, device: torch.device) -> None:
        self._path, self._device = path, device
        manifest = _read_manifest(path, tokenizer)
        arrays = self._load(_HEAD, "reference_head")
        with container.interpreting(path):
            self.settings, self.end_ids = dict(manifest["settings"]), list(manifest["end_ids"])
            self.continues, self._listed = manifest["continues"], manifest.get("texts")
            self._finish = Finish(*json.loads(arrays["finish"].tobytes()))
            self._arrays = [_restored(arrays[x], device) for x in ("weight", "bias") if x in arrays]
            self.width = len(self._arrays[0])

    def texts(self) -> list[Tokenized]:
        every = sorted(path.name for path in self._path.glob("text-*.safetensors"))
        return [_text_of(self._load(name, "reference_text")) for name in self._listed or every]

    def check(self, text: Tokenized, number: int) -> None:
        if not (self._path / _file_of(text)).exists():
            raise ValueError(f"it is not among the texts of {self._path}")

    def read(self, batch: Sequence[Tokenized], numbers: Sequence[int]) -> list[Tensor]:
        files = (self._load(_file_of(text), "reference_text") for text in batch)
        return [_restored(arrays["states"], self._device) for arrays in files]

    def head(self, states: Tensor) -> Tensor:
        return _linear(self._arrays, self._finish, states)

    def _load(self, name: str, kind: str) -> Arrays:
        if not (path := self._path / Path(name).name).exists():
            raise ValueError(
                f"{self._path} is unfinished, as it lacks {path.name}; call save_reference again, "
                "which goes on where it stopped"
            )
        return container.read(path, kind, FORMAT_VERSION)
