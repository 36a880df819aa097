import functools
import re

import pytest
import tiny
import toy
from hypothesis import given
from hypothesis import strategies as st
from solutions import solutions

import stepdiv
from stepdiv.core.scoring import split_steps
from stepdiv.core.scoring.splitting import setting_of

model = functools.cache(tiny.model)


def scored(response, steps, **options):
    return stepdiv.score(model(), tiny.tokenizer(), ["q"], [response], steps=steps, **options)[0]


def after(mark):
    return lambda text: re.split(f"(?<={mark})", text)


def at(*places):
    return lambda text: [text[a:b] for a, b in zip((0, *places), (*places, None), strict=True)]


@given(st.text("a1$ \n\r", min_size=1, max_size=12))
def test_lines_of_text_are_the_trackers_lines(text):
    assert split_steps(text) == toy.track(toy.encode(text)).steps["text"]


@pytest.mark.parametrize(
    ("pattern", "steps"),
    [
        (r"Step \d+", ["Step 1: a; b\n", "Step 22: c"]),
        (r"(?=Step)", ["# Step 1: a\n", "Step 2"]),
        (r"[;.]", ["a; ", "b.\n\n", "; c; $$"]),
        (r"(\n)\n", ["a\nb\n\n\n", "c\n\n"]),
        (r"never", ["a\nb"]),
    ],
)
def test_a_pattern(pattern, steps):
    assert scored("".join(steps), re.compile(pattern)).steps["text"] == steps


def test_a_function_gives_the_numbers_of_the_same_steps_by_rule():
    text = "a + b\n= c\nso d"
    got, want = (
        scored(text, after("\n"), answer_probe=True),
        scored(text, "line", answer_probe=True),
    )
    got.settings["steps"] = "line"
    toy.assert_same(got, want)


@pytest.mark.parametrize(
    ("parts", "places", "steps"),
    [
        (["a", "Step", "b"], [3], ["a", "Stepb"]),
        (["a", "Step", "b"], [2, 3, 3, 5], ["a", "Step", "b"]),
        (["Step", "b"], [0, 2], ["Stepb"]),
        (["a", "$$", "<eos>"], [1, 3], ["a", "$$"]),
        ([], [], []),
    ],
)
def test_a_token_that_is_cut_goes_to_the_later_step(parts, places, steps):
    assert scored(toy.encode(*parts), at(*places)).steps["text"] == steps


def test_a_character_keeps_its_bytes():
    assert scored("a文b", list).steps["length"].tolist() == [1, 3, 1]


@pytest.mark.parametrize("exclude", [r"(?<=<).*?>", ("<", ">")])
def test_excluded_text_makes_no_step(exclude):
    assert scored("a<b;c>;d", at(2, 4, 6), exclude=exclude).steps["text"] == ["a<b;c>", ";d"]


def test_turns_and_given_steps_stay():
    reply = [{"role": r, "content": "a;b"} for r in ("assistant", "user", "assistant")]
    trace = scored(reply, after(";"))
    assert trace.steps["text"] == ["a;", "bu>a;ba>", "a;", "b"]
    assert trace.steps["turn"].tolist() == [0, 0, 1, 1]
    trace = scored(["a;b ", "c "], after(";"))
    assert (trace.steps["text"], trace.settings["steps"]) == (["a;b ", "c "], "given")


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (str.split, r"text 1: .* at character 2 the text has ' cd' and they have 'cd'"),
        (str.strip, "must return a list of strings, got 'a'"),
        (lambda text: None, "must return a list of strings, got None"),
        (lambda text: [0, 1], r"must return a list of strings, got \[0, 1\]"),
    ],
)
def test_pieces_must_be_the_text(split, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepdiv.score(model(), tiny.tokenizer(), ["q", "q"], ["a", "ab cd"], steps=split)


class Chunks:
    def __init__(self, size):
        self.size = size

    def __call__(self, text):
        return [text] if len(text) <= self.size else [text[: self.size], *self(text[self.size :])]


def test_each_rule_has_a_setting_of_its_own_and_always_the_same():
    def rules():
        made = [after(";"), after(","), at(1), at(2), lambda x: [x[:1]], lambda x: [x[1:]]]
        made += [re.compile("a"), re.compile("b"), re.compile("a", re.I), re.compile("a").findall]
        made += [re.compile("b").findall, Chunks(1), Chunks(2), Chunks(3).__call__, list]
        return [*made, functools.partial(re.findall, "a"), functools.partial(re.findall, "b")]

    one, other = rules(), rules()
    assert len(set(map(setting_of, one))) == len(one)
    assert [*map(setting_of, one)] == [*map(setting_of, other)]


def test_a_setting_depends_on_the_globals_that_are_used_and_no_other():
    def setting(**names):
        return setting_of(eval("lambda text: [x + MARK for x in text.split()]", names))

    assert setting(MARK=";") == setting(MARK=";", split=1) != setting(MARK=",")


def test_a_stored_classifier_notices_another_rule(tmp_path):
    stepdiv.save([scored("a;b,c", after(mark)) for mark in ";,"], tmp_path / "traces")
    fitted, other = (trace.settings["steps"] for trace in stepdiv.load(tmp_path / "traces"))
    traces = solutions(120)[:40]
    for trace in traces:
        trace.settings["steps"] = fitted
    stepdiv.save_estimator(stepdiv.CorrectnessClassifier().fit(traces), tmp_path / "model")
    traces[0].settings["steps"] = other
    with pytest.raises(ValueError, match=f"its steps is '{other}', and in fit it was '{fitted}'"):
        stepdiv.load_estimator(tmp_path / "model").predict_proba(traces)
