"""Tells one model from another that has taken its name."""

import zlib
from pathlib import Path

from stepdiv.hosts.model_names import gguf_parts
from stepdiv.toolkit.runs.run_config import RunConfig

_SETTINGS = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin")
_BLOCKS, _BLOCK = 256, 4096


def _checksum(path: Path, whole: bool) -> str:
    """Training changes nearly every weight, so a megabyte from all over the file shows it."""
    size, crc = path.stat().st_size, 0
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK if whole else max(_BLOCK, size // _BLOCKS)):
            file.seek(start)
            crc = zlib.crc32(file.read(_BLOCK), crc)
    return f"{size} bytes, checksum {crc:08x}"


def _of_folder(folder: Path) -> dict[str, str]:
    weights = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])
    files = [folder / name for name in _SETTINGS if (folder / name).exists()] + weights
    return {path.name: _checksum(path, path.name in _SETTINGS) for path in files}


def checksums(config: RunConfig) -> dict[str, str]:
    """Of the files that shape a trace. A model from the hub must have been loaded."""
    if config.base_url:
        return {}
    path = Path(config.model)
    if path.is_dir():
        return _of_folder(path)
    if path.is_file():
        return {path.name: _checksum(path, whole=False)}
    from huggingface_hub import try_to_load_from_cache

    repository, file = gguf_parts(config.model)
    revision = config.arguments.get("revision")
    cached = try_to_load_from_cache(repository, file or "config.json", revision=revision)
    if not isinstance(cached, str):
        return {}
    return {file: _checksum(Path(cached), whole=False)} if file else _of_folder(Path(cached).parent)
