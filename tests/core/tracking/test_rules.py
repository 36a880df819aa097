import re

import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from toy import encode, track
from transformers import AutoTokenizer

import stepdiv

CASES = {
    "lines": ("line", ["a\nb\n\n  c"], ["a\n", "b\n\n  ", "c"]),
    "one-token delimiter": ("line", ["a", ".\n\n", "b"], ["a.\n\n", "b"]),
    "three-token delimiter": ("line", ["a.\n\nb"], ["a.\n\n", "b"]),
    "text after the newline": ("line", ["a", "\nB", "c"], ["a\nB", "c"]),
    "leading newlines": ("line", ["\n\na\nb"], ["\n\na\n", "b"]),
    "symbols join the next": ("line", ["a\n---\nb"], ["a\n", "---\nb"]),
    "split symbols too": ("line", ["a\n→\nb"], ["a\n", "→\nb"]),
    "last symbols join": ("line", ["So:\n$$\n\\boxed{5}\n$$"], ["So:\n", "$$\n\\boxed{5}\n$$"]),
    "only symbols": ("line", ["$$\n$$"], ["$$\n$$"]),
    "split emoji": ("line", ["😀", ".\n\n", "B"], ["😀.\n\n", "B"]),
    "split letters": ("line", ["é\n日本\n", "中"], ["é\n", "日本\n", "中"]),
    "special tokens": ("line", ["a\n<sep>b\n<eos>"], ["a\n", "b\n"]),
    "paragraphs": ("paragraph", ["a\nb\n\nc\n \t\nd"], ["a\nb\n\n", "c\n \t\n", "d"]),
    "windows paragraphs": ("paragraph", ["a\r\nb\r\n\r\nc"], ["a\r\nb\r\n\r\n", "c"]),
    "sentences": ("sentence", ["a 3.5? b! c.d\ne"], ["a 3.5? ", "b! ", "c.d\n", "e"]),
    "Chinese": ("sentence", ["先加五。", "中", "吗？对！好"], ["先加五。", "中吗？", "对！", "好"]),
    "list numbers": (
        "sentence",
        ["1. Sum. **12.** Cut 3. So"],
        ["1. Sum. ", "**12.** Cut 3. ", "So"],
    ),
    "a list number before a word": ("sentence", ["2.", " B", ". 3.5. a"], ["2. B. ", "3.5. ", "a"]),
    "space in the next word": ("sentence", ["a.", " B", " is"], ["a.", " B is"]),
    "fixed": (3, ["abc efg"], ["abc", " ef", "g"]),
    "fixed, then the end": (2, ["abcd<eos>"], ["ab", "cd"]),
    "fixed inside a character": (2, ["aéb"], ["a", "éb"]),
    "own delimiters": ([";", "=>"], ["a; b=c==> d\ne"], ["a; ", "b=c==> ", "d\ne"]),
    "a split delimiter": (["。"], ["日。本"], ["日。", "本"]),
    "a special delimiter": (["<sep>"], ["a<sep>b"], ["a", "b"]),
    "thinking ends a step": ("line", ["a</think>b"], ["a</think>", "b"]),
    "the opening tag is no step": ("line", ["<think>\na\nb"], ["<think>\na\n", "b"]),
}


@pytest.mark.parametrize("case", CASES)
def test_steps(case):
    rule, parts, expected = CASES[case]
    ids = encode(*parts)
    trace = track(ids, steps=rule)
    assert trace.steps["text"] == expected
    assert trace.text == "".join(expected)
    toy.assert_numbers(trace, toy.logits_for(ids))


@pytest.mark.parametrize(
    ("text", "thinking"),
    [
        ("a\n\nb\n</think>\n\nc", [True, True, False]),
        ("a\n<think>b\nc", [False, True, True]),
        ("a\nb", [False, False]),
    ],
)
def test_thinking(text, thinking):
    assert track(encode(text)).steps["thinking"].tolist() == thinking


@pytest.mark.parametrize(
    ("text", "chosen", "expected"),
    [
        ("a\nxx\nb", "110001", ["a\nxx\n", "b"]),
        ("x\na\nb", "00111", ["x\na\n", "b"]),
        ("ax\nb", "1001", ["ax\n", "b"]),
        ("a\n$x", "1110", ["a\n$x"]),
        ("xx", "00", ["xx"]),
    ],
)
def test_excluded_tokens_make_no_step(text, chosen, expected):
    include = [flag == "1" for flag in chosen]
    trace = track(encode(text), include=include)
    assert trace.steps["text"] == expected
    toy.assert_numbers(trace, toy.logits_for(include), include)


def split_by_the_definition(pieces, delimiter, unseen="^$"):
    steps = [""]
    for piece in pieces:
        if piece.strip() and re.search(
            rf"(?s)[^\W_].*{delimiter}", re.sub(unseen, r"\g<0>x", steps[-1] or " ")
        ):
            steps.append("")
        steps[-1] += piece
    if len(steps) > 1 and not re.search(r"[^\W_]", steps[-1]):
        steps[-2:] = ["".join(steps[-2:])]
    return steps


@given(
    st.lists(st.sampled_from([*toy.WORDS, *"a.\n ;-"]), min_size=1, max_size=30),
    st.sampled_from([("line", r"\n"), ("paragraph", r"\n\s*\n"), ([";", "-."], r"(;|-\.)")]),
)
def test_any_tokens_split_as_defined(pieces, rule):
    trace = track(encode(*pieces), steps=rule[0])
    assert trace.steps["text"] == split_by_the_definition(pieces, rule[1])


@given(st.lists(st.sampled_from([*"a.?! \n$", " B", "12"]), min_size=1, max_size=30))
def test_any_tokens_split_into_sentences_as_defined(pieces):
    # A token's own leading space can end the sentence before it.
    parted = [part for piece in pieces for part in re.findall(r" |[^ ]+", piece)]
    expected = split_by_the_definition(parted, r"(\n|[.?!]\s)", unseen=r"^\W*\d+\.")
    trace = track(encode(*pieces), steps="sentence")
    assert [text.strip() for text in trace.steps["text"]] == [text.strip() for text in expected]


@given(st.text("a1\n é", min_size=1, max_size=20), st.integers(1, 5))
def test_a_count_gives_steps_of_that_many_tokens_but_for_the_last(text, count):
    *whole, last = track(encode(text), steps=count).steps["length"]
    assert set(whole) <= {count} and 1 <= last <= 2 * count


@given(st.lists(st.tuples(st.sampled_from("a$\n"), st.booleans()), min_size=1, max_size=20))
def test_no_step_is_made_of_excluded_tokens_or_of_symbols(tokens):
    pieces, include = zip(*tokens, strict=True)
    trace = track(encode(*pieces), include=list(include))
    counting = [at for at, token in enumerate(tokens) if token == ("a", True)]
    assert trace.n_steps == max(1, len(set(trace.tokens["step"][counting])))
    assert all(include[start] for start in trace.steps["start"][1:])


@given(st.lists(st.integers(0, 299), min_size=1, max_size=30))
def test_any_ids_keep_the_tokenizers_text(ids):
    trace = track(ids, eos_token_id=[])
    assert trace.text == toy.tokenizer().decode(ids, skip_special_tokens=True)
    assert "".join(trace.steps["text"]) == "".join(trace.tokens["text"]) == trace.text


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_real_tokenizers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer.encode("Zoé has 3.5 pies. Is it so? Yes!")
    tracker = stepdiv.Tracker(tokenizer, steps="sentence")
    for token, row in zip(ids, toy.logits_for(ids, width=len(tokenizer)), strict=True):
        tracker.update(row[None], [token])
    assert tracker.finish()[0].steps["text"] == ["Zoé has 3.5 pies.", " Is it so?", " Yes!"]


@pytest.mark.parametrize("rule", ["lines", "\n", 0, True, [], [""], 2.5, None])
def test_a_wrong_rule_lists_the_right_ones(rule):
    with pytest.raises(ValueError, match='"line", "paragraph", "sentence"'):
        stepdiv.Tracker(toy.tokenizer(), steps=rule)
