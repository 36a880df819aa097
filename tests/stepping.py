"""The comparison of what `on_step` was given with the finished traces."""

import dataclasses

import numpy as np


def assert_steps(steps, traces):
    assert len(steps) == sum(trace.n_steps for trace in traces)
    for row, trace in enumerate(traces):
        own = [dataclasses.asdict(step) for step in steps if step.row == row]
        indices = list(range(trace.n_steps))
        known = {
            "row": [row] * len(indices),
            "index": indices,
            "top_k_confidence": [None] * len(own),
        }
        known |= {"last": [i == indices[-1] for i in indices], **trace.steps}
        for step in own:
            csd = {name: [np.nan, *values][step["index"]] for name, values in trace.csd.items()}
            np.testing.assert_equal(step.pop("csd"), csd)
        for name in own[0]:
            np.testing.assert_equal([step[name] for step in own], list(known[name]), name)
