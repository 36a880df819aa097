import json
import math

import numpy as np
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

import stepdiv


def test_a_span_sums_the_tokens_that_it_touches():
    trace = toy.track(toy.encode("é", "So", "12", "x"), include=[True] * 4 + [False])
    assert trace.tokens["offset"].tolist() == [0, 0, 1, 3, 5]
    logprob = trace.tokens["logprob"].astype(float)
    for (start, end), tokens in {(0, 1): [0, 1], (2, 4): [2, 3], (3, 6): [3]}.items():
        span = trace.span(start, end)
        assert (span.text, span.n_tokens) == (trace.text[start:end], len(tokens))
        assert (span.logprob, span.min_logprob) == (logprob[tokens].sum(), logprob[tokens].min())
    assert math.isnan(trace.span(2, 2).logprob)
    expected = trace.span(2, 4)
    del trace.tokens["offset"]
    assert trace.span(2, 4) == expected
    joined = stepdiv.join([trace, trace])
    np.testing.assert_equal(joined.tokens["offset"][5:], [6, 6, 7, 9, 11])
    with pytest.raises(ValueError, match="6 characters"):
        trace.span(0, 7)


def texts(text):
    return {path: span.text for path, span in toy.track(toy.encode(text)).fields().items()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '```json\n{"total": 7.5, "items": [{"name": "a\\"b"}, null]}\n```',
            {"total": "7.5", "items[0].name": 'a\\"b', "items[1]": "null"},
        ),
        ('<think>{"a": 1}</think>See [1]. {"a": 2, "b.c": ""}', {"a": "2", '["b.c"]': '""'}),
        ('<call>{"f": "x"}</call><call>{"f": "y"}</call>', {"[0].f": "x", "[1].f": "y"}),
        ("[3, 4]", {"[0]": "3", "[1]": "4"}),
        ('{"items": [{"name": "a"}, {"na', {}),
        ("No JSON {here}.", {}),
    ],
)
def test_fields(text, expected):
    assert texts(text) == expected


@given(
    st.dictionaries(
        st.text("ab", min_size=1, max_size=2),
        st.lists(st.integers() | st.text('é{"\n,', min_size=1), max_size=2),
        min_size=1,
    ),
    st.sampled_from([None, 1]),
)
def test_each_field_is_its_value(document, indent):
    expected = {
        f"{key}[{i}]": json.dumps(x, ensure_ascii=False)[
            slice(1, -1) if isinstance(x, str) else slice(None)
        ]
        for key, values in document.items()
        for i, x in enumerate(values)
    }
    assert texts(json.dumps(document, ensure_ascii=False, indent=indent)) == expected
