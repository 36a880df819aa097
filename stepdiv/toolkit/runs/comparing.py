"""
A comparison as several runs, with one model in memory at a time: the first model's run, which also
saves the reference, and then a run for each other model, which reads that.
"""

import functools
import gc
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from stepdiv import Comparison, Trace, scan
from stepdiv.core.scoring import (
    ComparingReader,
    ModelReader,
    SavingReader,
    StoredReader,
    check_same_vocabulary,
    input_device,
)
from stepdiv.core.trace import folder
from stepdiv.hosts.loading import load_model
from stepdiv.toolkit.files.problems import Problems
from stepdiv.toolkit.runs.engine_transformers import TransformersEngine
from stepdiv.toolkit.runs.ranks import Stage
from stepdiv.toolkit.runs.resume import CHECKSUM
from stepdiv.toolkit.runs.run_config import RunConfig
from stepdiv.toolkit.runs.run_loop import RunLoop

FIRST, REFERENCE = "first", "reference"


@dataclass(frozen=True)
class _ComparingConfig(RunConfig):
    """Its engine's model is a reader, which `score` takes in a model's place."""

    reference: Path = field(default_factory=Path)
    tokenizer: Any = None
    weights: str | None = None
    """The checksum of the reference's model, or None while that is the model."""

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"command": "compare", "reference": self.weights}

    def start_engine(self) -> TransformersEngine:
        model, tokenizer = load_model(self.model, self.device, self.dtype, self.device_map)
        engine = TransformersEngine(model, self.tokenizer, **self.tracking)
        if self.weights is None:
            engine.model = SavingReader(model, self.tokenizer, self.reference)
        else:
            check_same_vocabulary(self.tokenizer, tokenizer, self.model)
            first = StoredReader(self.reference, self.tokenizer, input_device(model))
            other = ModelReader(model)
            other.settings["model"] = self.model
            engine.model = ComparingReader(first, other, self.tokenizer, None, self.tracking)
        return engine


def run_names(others: Sequence[str], output: Path) -> dict[str, str]:
    """Each model's folder: the end of its name, with a checksum if another model has taken that."""
    names, taken = {}, {FIRST, REFERENCE, ""}
    for name in dict.fromkeys(others):
        end = re.sub(r"\.gguf$|[^\w.-]", "", Path(name).name).strip(".")
        checked = f"{end}-{zlib.crc32(name.encode()):08x}"
        is_free = end.lower() not in taken and not (output / checked).exists()
        if is_free and (output / end / folder.MANIFEST).exists():
            is_free = Path(folder.read_manifest(output / end).get("model", "")) == Path(name)
        names[name] = end if is_free else checked
        taken.add(names[name].lower())
    return names


def fill_runs(
    loop: RunLoop,
    tokenizer: Any,
    others: Sequence[str],
    output: Path,
    read: Callable[..., Problems],
    limit: int | None,
    starting: Callable[[str], None],
) -> list[str]:
    """`loop` is that of the first model. Rank 0 gets the reasons why texts were skipped."""
    reference, skipped = output / REFERENCE, list[str]()
    if output.is_file() or any((output / x).exists() for x in (folder.MANIFEST, "config.json")):
        raise ValueError(f"{output} is in use for something else; choose another folder")
    if (output / FIRST / folder.MANIFEST).exists() and not reference.exists():
        raise ValueError(f"{reference} is gone, and every model needs it; choose another folder")
    config = _ComparingConfig(**vars(loop.config), reference=reference, tokenizer=tokenizer)

    note_once = functools.cache(loop.note)
    for model, name in [(config.model, FIRST), *run_names(others, output).items()]:
        starting(model)
        config, ranks = replace(config, model=model), Stage(loop.ranks, name)
        stage = replace(loop, config=config, ranks=ranks, note=note_once)
        if summary := stage.fill(output / name, read, limit):
            skipped += summary.skipped
        if name == FIRST:
            manifest = json.loads((reference / folder.MANIFEST).read_bytes()) if summary else {}
            config = replace(config, weights=ranks.broadcast("weights", manifest.get("weights")))
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
    return list(dict.fromkeys(skipped))


@dataclass
class _Among:
    """A run's traces of some rows. It can be looped over again."""

    run: Path
    rows: set[int]

    def __iter__(self) -> Iterator[Trace]:
        return (trace for trace in scan(self.run) if trace.meta[CHECKSUM] in self.rows)


def ranked(runs: Iterable[Path], rows: set[int]) -> list[tuple[Path, Comparison]]:
    """From the least mean KL to the most, on those of the rows that every run holds."""
    runs = list(runs)
    rows = rows.intersection(*({trace.meta[CHECKSUM] for trace in scan(run)} for run in runs))
    comparisons = [(run, Comparison(_Among(run, rows))) for run in runs]
    return sorted(comparisons, key=lambda pair: (pair[1].broken > 0, pair[1].kl))
