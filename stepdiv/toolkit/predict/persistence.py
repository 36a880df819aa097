"""Saves fitted classifiers as JSON and arrays, with no pickle."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Arrays, container
from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.feature_groups import BETWEEN_STEPS
from stepdiv.toolkit.predict.features import TraceFeatures
from stepdiv.toolkit.predict.gate import Gate
from stepdiv.toolkit.predict.sequence_classifier import SequenceClassifier
from stepdiv.toolkit.predict.step_classifier import StepClassifier

FORMAT_VERSION = 1

_OURS = (TraceFeatures, CorrectnessClassifier, StepClassifier, SequenceClassifier, Gate)
_CLASSES: dict[str, Any] = {each.__name__: each for each in (*_OURS, FrozenEstimator)}


def _encode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {"array": name}
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, np.random.RandomState):
        return {"random_state": _encode(value.get_state(), arrays)}
    if type(value) not in _CLASSES.values():
        raise TypeError(
            f"a {type(value).__name__} cannot be saved without pickle; "
            f"only {[each.__name__ for each in _OURS]} can"
        )
    fitted = {name: x for name, x in vars(value).items() if name.endswith("_")}
    parts = {"parameters": value.get_params(deep=False), "fitted": fitted}
    return {"class": type(value).__name__} | {k: _encode(x, arrays) for k, x in parts.items()}


def _decode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    if "dict" in value:
        return {key: _decode(item, arrays) for key, item in value["dict"].items()}
    if "random_state" in value:
        random = np.random.RandomState()
        random.set_state(tuple(_decode(value["random_state"], arrays)))
        return random
    if value["class"] not in _CLASSES:
        raise ValueError(f"it names the class {value['class']!r}, unknown to this stepdiv")
    estimator = _CLASSES[value["class"]](**_decode(value["parameters"], arrays))
    vars(estimator).update(_decode(value["fitted"], arrays))
    if isinstance(estimator, TraceFeatures) and hasattr(estimator, "names_"):
        _keep_summaries(estimator)
    return estimator


def _keep_summaries(features: TraceFeatures) -> None:
    """0.1.0 summed up a divergence beyond its six as any step column, as "steps/…" does."""
    for i, group in enumerate(features.groups_):
        if group.startswith(BETWEEN_STEPS) and f"{group}/step_mean" in features.names_:
            features.groups_[i] = f"steps/{group}"
            features.names_ = [
                f"steps/{name}" if name.rpartition("/")[0] == group else name
                for name in features.names_
            ]


def save_estimator(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted classifier, gate or `TraceFeatures` as safetensors, whole or not at all."""
    check_is_fitted(estimator)
    arrays: Arrays = {}
    index = json.dumps(_encode(estimator, arrays)).encode()
    arrays["index"] = np.frombuffer(index, np.uint8)
    container.write(Path(path), "estimator", FORMAT_VERSION, arrays)


def load_estimator(path: str | os.PathLike[str]) -> Any:
    """Read what `save_estimator` wrote."""
    arrays = container.read(Path(path), "estimator", FORMAT_VERSION)
    with container.interpreting(Path(path)):
        estimator = _decode(json.loads(arrays["index"].tobytes()), arrays)
        if type(estimator) not in _CLASSES.values():
            raise TypeError(f"it holds a {type(estimator).__name__}")
    return estimator
