import numpy as np
import pytest
import tiny
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

from stepdiv import STOP
from stepdiv.estimators import Case, TagConfidence, Tags
from stepdiv.estimators.models.case import user
from stepdiv.estimators.models.language_model import Prompt

TAGS = Tags()
FORMS = [
    *("[{}]", "[ {} ].", "({})", "**[{}]**", "[**{}**]", "<{}>", "{{{}}}", "【{}】", "[[{}]]"),
    *("[Confidence: {}]", "(confidence = {})", "**Confidence:** {}", "Tag: {}.", "\\[{}\\]"),
    *("<confidence>{}</confidence>", "— {}", "`[{}]`", "[{}", "\n[{}]", "\n\n*{}*", '["{}"]'),
]
SPELLINGS = [
    str,
    str.upper,
    str.title,
    *(lambda t, x=x: t.replace("-", x) for x in (" ", "_", "", "‑")),
]
QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def parsed(text, tags=TAGS):
    return [(step.text, step.tag) for step in tags.parse(text)]


@QUICK
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["So 2 + [3] = 5.", "It is likely that x (y) < 4", "答案是五。"]),
            st.sampled_from([*TAGS.vocabulary, None]),
            st.sampled_from(FORMS),
            st.sampled_from(SPELLINGS),
        )
    ),
    st.sampled_from(["\n", "\r\n", " \n\n"]),
)
def test_tags_are_found_however_they_are_written(steps, gap):
    lines = [
        f"{text} {form.format(spell(tag))}" if tag else text for text, tag, form, spell in steps
    ]
    assert parsed(gap.join(lines)) == [step[:2] for step in steps]


@QUICK
@given(
    st.lists(
        st.sampled_from([*"[]()<>*:.-\n a1İ", "likely", "guessing", "Confidence", "TAG"])
        | st.text(max_size=2)
    )
)
def test_any_text_parses_into_pieces_of_itself(parts):
    text = "".join(parts)
    for step in TAGS.parse(text):
        assert step.tag is None or (step.tag in TAGS.vocabulary and step.tag in text.lower())
        assert step.text and all(word in text for word in step.text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A. [likely] B. (guessing) C.", [("A.", "likely"), ("B.", "guessing"), ("C.", None)]),
        ("[likely] A.\nStep 2: [guessing] B.", [("A.", "likely"), ("Step 2: B.", "guessing")]),
        ("A [likely] [guessing]", [("A", None)]),
        ("A [likely]\n[likely]", [("A", "likely")]),
        ("[likely]\nA\n[guessing]\nB", [("A", "likely"), ("B", "guessing")]),
        ("42 [uncertain]", [("42", "uncertain")]),
        ("[likely]", []),
    ],
)
def test_where_a_tag_belongs(text, expected):
    assert parsed(text) == expected


@pytest.mark.parametrize(
    "text",
    ["A [unlikely]", "A [not likely]", "He (likely) left.", "That is **likely**", "A [likelyhood]"],
)
def test_prose_is_not_a_tag(text):
    assert parsed(text) == [(text, None)]


def test_a_vocabulary_of_ones_own():
    tags = Tags({"very sure": 0.9, "sure": 0.6, "not sure": 0.1})
    assert parsed("A [Not-Sure]\nB [sure]", tags) == [("A", "not sure"), ("B", "sure")]
    assert "[very sure], [sure], [not sure]" in tags.prompt
    for wrong in ({"a": 0.1, "b": 0.9}, {"a": 90, "b": 10}, {"a": 0.9}, {"a b": 0.9, "a-b": 0.1}):
        with pytest.raises(ValueError, match="must"):
            Tags(wrong)


def test_written_tags_as_confidence():
    with pytest.warns(UserWarning, match="no tag"):
        found = TagConfidence().by_step([Case("Q", ["A [likely]", "B", "[guessing]"])])
    np.testing.assert_equal(found, [[0.75, np.nan, 0.15]])


def test_the_distribution_is_read_where_the_tag_would_stand():
    local, case = tiny.local(), Case("Q", ["A [likely]\n", "B [guessing]"])
    asked = Prompt([user(f"Q\n\n{TAGS.prompt}")], prefill="A [likely]\nB [")
    (expected,) = local.choose([asked], list(TAGS.vocabulary))
    (found,) = TAGS.distribution(local, [case])
    np.testing.assert_allclose(np.log(found[1]), np.log(expected), atol=1e-4)
    assert TagConfidence(local).whole([case]) == pytest.approx(
        [found[1] @ [0.95, 0.75, 0.45, 0.15]]
    )


@pytest.mark.parametrize(("at", "steps"), [(None, [1, 3]), ("guessing", [3])])
def test_a_low_tag_calls_back_during_tracking(at, steps):
    calls = []
    text = "A [likely]\nB (Uncertain)\nC is uncertain\nD [guessing]"
    toy.track(toy.encode(text), on_step=TAGS.on_low(lambda *call: calls.append(call), at))
    assert [step.index for step, _ in calls] == steps
    assert calls[-1][1] == "guessing"


def test_a_low_tag_can_end_its_sequence():
    steps = []
    toy.track(toy.encode("A [likely]\nB [guessing]"), on_step=steps.append)
    assert [*map(TAGS.on_low(lambda *_: STOP), steps)] == [None, STOP]
