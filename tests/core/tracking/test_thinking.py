import families
import pytest
import torch
import toy
from families import FAMILIES

import stepdiv


def traced(tokenizer, prompt, text, **options):
    """By `record`, after checking that `score` and the live steps say the same."""
    model, live = families.model(), []
    with stepdiv.record(model, tokenizer, on_step=live.append, **options) as recording:
        output = model.generate(
            **families.writing(tokenizer, prompt, text),
            return_dict_in_generate=True,
            output_logits=True,
        )
    (trace,), (scored,) = (
        recording.traces,
        stepdiv.score(model, tokenizer, [prompt], [text], **options),
    )
    toy.assert_numbers(trace, torch.cat(output.logits))
    trace.end("stop")  # the text is whole, though it has no end token
    assert [step.text for step in live] == trace.steps["text"] == scored.steps["text"]
    assert trace.steps["thinking"].tolist() == scored.steps["thinking"].tolist()
    assert (trace.answer, trace.answer_text) == (scored.answer, scored.answer_text)
    return trace


@pytest.mark.parametrize("by_prompt", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_comes_after_the_thinking(family, by_prompt):
    opening, closing, _ = FAMILIES[family]
    prompt, start = (f"Sum?\n{opening}", "") if by_prompt else ("Sum?\n", opening)
    text = f"{start}\nPerhaps \\boxed{{29}}.\n\nNo.\n{closing}\n\nIt is 31."
    trace = traced(families.of_family(family), prompt, text)
    assert trace.steps["thinking"].tolist() == [True, True, False]
    assert "Perhaps" in trace.steps["text"][0] and trace.steps["text"][2] == "It is 31."
    assert (trace.answer, trace.answer_text) == ("31", "\n\nIt is 31.")
    assert stepdiv.vote([trace]).answer == "31"


@pytest.mark.parametrize("by_prompt", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_thinking_that_is_cut_off_has_no_answer(family, by_prompt, tmp_path):
    opening = FAMILIES[family][0]
    prompt, start = (f"Sum?\n{opening}", "") if by_prompt else ("Sum?\n", opening)
    trace = traced(families.of_family(family), prompt, f"{start}The answer is 31.\nBut wait")
    stepdiv.save(trace, tmp_path / "a")
    for each in (trace, *stepdiv.load(tmp_path / "a")):
        assert each.steps["thinking"].tolist() == [True, True]
        assert each.answer is stepdiv.vote([each]).answer is None
        assert stepdiv.grade(each.answer_text, 31).correct is False


def test_markers_of_your_own():
    tokenizer, text = families.of_family("several tokens"), "((hm\n\\boxed{2}\n))It is 3."
    trace = traced(tokenizer, "Sum?", text, thinking=("((hm", "))"))
    assert trace.steps["text"] == ["((hm\n\\boxed{2}\n))", "It is 3."]
    assert (trace.answer, traced(tokenizer, "Sum?", text).answer) == ("3", "2")
    with pytest.raises(ValueError, match="two different markers"):
        stepdiv.Tracker(tokenizer, thinking="</think>")


@pytest.mark.parametrize("family", ["Qwen3", "several tokens"])
@pytest.mark.parametrize("prompt", ["Use <think> tags. Sum?", "u><think> is a tag<eos>a>"])
def test_a_prompt_that_speaks_of_a_marker_opens_nothing(family, prompt):
    trace = traced(families.of_family(family), prompt, "So\n</b> 31")
    assert (trace.steps["text"], trace.answer) == (["So\n", "</b> 31"], "31")
    assert not trace.steps["thinking"].any()


def test_a_final_channel_with_no_analysis_is_no_thinking():
    trace = traced(families.of_family("gpt-oss"), "Where?", "<|channel|>final<|message|>Rome")
    assert (trace.steps["thinking"].tolist(), trace.answer_text) == ([False], "Rome")


def test_an_answer_of_symbols_is_kept():
    trace = traced(families.of_family("Mistral"), "Close it.", "[THINK]Two are open.[/THINK]] )")
    assert stepdiv.grade(trace.answer_text, "] )").correct
