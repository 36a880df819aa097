"""A damaged file gives an error that names it, or the very data that was saved."""

import json
import shutil
from functools import cache, reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepdiv
from stepdiv.core.trace import container, folder
from stepdiv.toolkit.runs.run_folder import RunFolder

TESTS = Path(__file__).parents[2]
TRACES = TESTS / "toolkit/predict/files/judged-v1.safetensors"
GATE = TESTS / "toolkit/predict/files/gate-v1.safetensors"
RUN = TESTS / "toolkit/runs/files/run-v1"

ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 2**31, 2**63, 1.5, "", "2", "9" * 5000, "F32", "BF16", "F8_E4M3", [], {}]
)


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))


def edited(draw, content):
    """The JSON with one value replaced or removed."""
    root = [json.loads(content)]
    paths = list(paths_in(root))[1:]
    *path, key = paths[draw(st.integers(0, len(paths) - 1))]
    parent = reduce(getitem, path, root)
    parent[key] = draw(ODD_VALUES)
    if path and draw(st.booleans()):
        del parent[key]
    return json.dumps(root[0]).encode()


def damaged(draw, content):
    is_json = content.startswith(b"{\n")
    end = len(content) if is_json else 8 + int.from_bytes(content[:8], "little")
    at = draw(st.integers(0, end - 1) | st.integers(0, len(content) - 1))
    match draw(st.sampled_from(["flip", "cut", "overwrite", "insert", "edit"])):
        case "flip":
            byte = content[at] ^ draw(st.integers(1, 255))
            return content[:at] + bytes([byte]) + content[at + 1 :]
        case "cut":
            return content[:at]
        case "overwrite":
            return content[:at] + bytes(len(content[at : at + 64])) + content[at + 64 :]
        case "insert":
            return content[:at] + draw(st.binary(min_size=1, max_size=8)) + content[at:]
    if is_json:
        return edited(draw, content)
    header = edited(draw, content[8:end])
    return len(header).to_bytes(8, "little") + header + content[end:]


def attempt(load, path):
    try:
        return load(path)
    except ValueError as error:
        assert str(path) in str(error)
        return None


def traces_in(path):
    return [vars(trace) for trace in stepdiv.load(path)]


def verdicts_of(path):
    gate = stepdiv.load_estimator(path)
    return gate.threshold_, gate.predict_proba(stepdiv.load(TRACES))


@cache
def undamaged(load, path):
    return load(path)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    path = tmp_path_factory.mktemp("damage")
    shutil.copytree(RUN, path / "run")
    return path


@pytest.mark.parametrize(("saved", "load"), [(TRACES, traces_in), (GATE, verdicts_of)])
@settings(max_examples=200)
@given(st.data())
def test_traces_and_estimators(scratch, saved, load, data):
    (path := scratch / "file").write_bytes(damaged(data.draw, saved.read_bytes()))
    if (loaded := attempt(load, path)) is not None:
        np.testing.assert_equal(loaded, undamaged(load, saved))


@settings(max_examples=150)
@given(st.data())
def test_a_manifest(scratch, data):
    path, whole = scratch / "run", folder.read_manifest(RUN)
    (path / folder.MANIFEST).write_bytes(damaged(data.draw, (RUN / folder.MANIFEST).read_bytes()))
    if (loaded := attempt(traces_in, path)) is not None:
        np.testing.assert_equal(loaded, undamaged(traces_in, RUN))
    if attempt(lambda path: RunFolder(path, whole), path):
        assert {name: folder.read_manifest(path).get(name) for name in whole} == whole


def with_edited_index(draw, saved, kind, path):
    """As another program might write it: the checksum is right."""
    arrays = container.read(saved, kind, 1)
    arrays["index"] = np.frombuffer(edited(draw, arrays["index"].tobytes()), np.uint8)
    container.write(path, kind, 1, arrays)


@given(st.data())
def test_an_edited_index_never_moves_a_number_to_another_trace(scratch, data):
    with_edited_index(data.draw, TRACES, "traces", path := scratch / "file")
    if (loaded := attempt(stepdiv.load, path)) is not None:
        np.testing.assert_equal(
            *([t.tokens["entropy"] for t in each] for each in (loaded, stepdiv.load(TRACES)))
        )


@given(st.data())
def test_an_edited_index_gives_an_estimator_or_an_error(scratch, data):
    with_edited_index(data.draw, GATE, "estimator", path := scratch / "file")
    assert isinstance(attempt(stepdiv.load_estimator, path), stepdiv.Gate | None)
