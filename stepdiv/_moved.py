"""The module paths of earlier releases that pickles and users' vLLM extensions name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the module that has its classes now.
MOVED = {
    "stepdiv.estimators.asking": "stepdiv.estimators",
    "stepdiv.estimators.base": "stepdiv.estimators",
    "stepdiv.estimators.case": "stepdiv.estimators",
    "stepdiv.estimators.dialogues": "stepdiv.toolkit.confidence.dialogues",
    "stepdiv.estimators.endpoint": "stepdiv.estimators",
    "stepdiv.estimators.heads": "stepdiv.estimators",
    "stepdiv.estimators.language_model": "stepdiv.estimators",
    "stepdiv.estimators.local": "stepdiv.estimators",
    "stepdiv.estimators.perturbations": "stepdiv.estimators",
    "stepdiv.estimators.reading": "stepdiv.estimators",
    "stepdiv.estimators.reward": "stepdiv.estimators",
    "stepdiv.estimators.tags": "stepdiv.toolkit.confidence.tags",
    "stepdiv.hosts.cutting": "stepdiv",
    "stepdiv.hosts.vllm_worker": "stepdiv.core.integrations.vllm_worker",
    "stepdiv.learn.classifier": "stepdiv",
    "stepdiv.learn.features": "stepdiv",
    "stepdiv.learn.gate": "stepdiv",
    "stepdiv.learn.sequence": "stepdiv",
    "stepdiv.learn.steps": "stepdiv",
    "stepdiv.ops.divergence": "stepdiv",
    "stepdiv.ops.stats": "stepdiv",
    "stepdiv.trace.trace": "stepdiv",
    "stepdiv.tracking.courier": "stepdiv",
}
_PACKAGES = {name.rpartition(".")[0] for name in MOVED}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        known = name in MOVED or name in _PACKAGES
        return ModuleSpec(name, self, is_package=name in _PACKAGES) if known else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            moved = importlib.import_module(MOVED[module.__name__])
            vars(module)["__getattr__"] = lambda name: getattr(moved, name)


def install() -> None:
    sys.meta_path.append(_Importer())
