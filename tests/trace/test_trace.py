import numpy as np
import toy

import stepdiv


def test_printing():
    trace = toy.track(toy.encode("one\x1b[2J\ntwo<eos>"))
    assert repr(trace) == "<Trace: 12 tokens, 2 steps, finish_reason='stop', \"one\\x1b[2J two\">"
    first, last = str(trace).splitlines()[2:]
    numbers = [
        trace.steps["entropy"],
        trace.steps["self_certainty"],
        trace.csd["js"],
        trace.sfc["js"],
    ]
    assert first.split() == ["0", *(f"{values[0]:.3f}" for values in numbers), "one\\x1b[2J"]
    assert last.split()[-3:] == ["-", "-", "two"]
    assert str(stepdiv.Trace()).startswith("Trace: 0 tokens, 0 steps")


def test_tables():
    trace = toy.track(toy.encode("a\nb\nc"))
    trace.steps["hidden"] = np.zeros((3, 4))
    steps, tokens = trace.to_pandas(), trace.to_pandas("token")
    assert steps["text"].tolist() == ["a\n", "b\n", "c"]
    np.testing.assert_equal(steps["sfc/kl"].to_numpy(), [*trace.sfc["kl"], np.nan])
    assert tokens["step"].tolist() == [0, 0, 1, 1, 2]
    assert tokens["token_id"].tolist() == toy.encode("a\nb\nc")
