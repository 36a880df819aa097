"""Which traces count as one problem, and which ways of asking a gate tells apart."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import toy

import stepdiv
from stepdiv import CorrectnessClassifier, Gate
from stepdiv.toolkit.predict.grouping import problem_numbers, samples_by_question

EXAMPLE = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "3"}]


def messages(question, system, turns=()):
    return [{"role": "system", "content": system}, *turns, {"role": "user", "content": question}]


def asked(question, system="Be brief.", turns=(), answer=4, **options):
    reply = {"tokens": ["It", " is", f" {answer}"], "logprobs": [-0.1, -0.1, -answer / 10]}
    request = {"messages": messages(f"{question}?", system, turns), **options}
    return replace(stepdiv.from_completion(reply, request=request)[0], label=answer == 4)


def count(traces):
    return len(set(problem_numbers(traces)))


@pytest.mark.parametrize("system", ["Today is 2026-03-{:02}.", "The user is customer {}."])
def test_a_question_is_one_problem_under_any_system_prompt(system):
    traces = [asked(i, system.format(day)) for i in range(15) for day in range(1, 21)]
    assert count(traces) == 15 and stepdiv.vote(traces[:2]).answer == "4"
    with pytest.warns(UserWarning, match="15 held-out problems are too few"):
        assert not Gate("mean log-probability").fit(traces).predict(traces).any()


def test_a_template_that_leaves_no_mark_in_the_text_still_shows_the_question():
    tokenizer = copy.deepcopy(toy.tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<sep>' if m.role == 'user' else '<pad>' }}{{ m.content }}"
        "{% endfor %}{% if add_generation_prompt %}<pad>{% endif %}"
    )

    def tracked(*parts):
        text = tokenizer.apply_chat_template(
            messages(*parts), add_generation_prompt=True, tokenize=False
        )
        tracker = stepdiv.Tracker(tokenizer)
        tracker.update(torch.zeros(1, 300), [5])
        return tracker.finish(prompts=[tokenizer.encode(text)])[0]

    traces = [tracked(f"{i}?", f"For {name}.") for i in range(3) for name in ("Zoë", "Al")]
    traces.append(tracked("0?", "For Al.", EXAMPLE))
    assert problem_numbers(traces).tolist() == [0, 0, 1, 1, 2, 2, 0]
    assert traces[0].settings["earlier_turns"] is None is not traces[-1].settings["earlier_turns"]


def test_retrieved_text_before_one_fixed_message_makes_the_problem():
    traces = [asked("Answer from the text", f"Text {i // 2}.") for i in range(60)]
    assert count(traces) == len(samples_by_question(traces)) == 30
    assert count([*traces, asked("Another")]) == 31
    with pytest.raises(ValueError, match="different problems"):
        stepdiv.vote([replace(traces[i], group=i) for i in (0, 2)])


def test_paraphrases_under_one_group_are_samples():
    traces = [replace(asked(i, answer=4 + (i % 7 > 4)), group=i // 4) for i in range(80)]
    assert CorrectnessClassifier(C=1, labels="agreement").fit(traces).n_traces_ == 80
    assert stepdiv.vote(traces[4:8]).shares == {"4": 0.5, "5": 0.5}


def test_one_prompt_under_many_groups_is_explained():
    traces = [replace(asked("Describe it", answer=4 + i % 2), group=i) for i in range(80)]
    with pytest.raises(ValueError, match=r"80 traces count as 1 problem.*media"):
        stepdiv.evaluate(traces, classifiers={})
    with pytest.warns(UserWarning, match="80 traces count as 1 problem"):
        Gate("length").fit(traces)
    assert count([replace(trace, meta={"media": f"{trace.group}.pdf"}) for trace in traces]) == 80


@pytest.mark.parametrize(
    "change",
    [
        {"turns": EXAMPLE},
        {"reasoning_effort": "low"},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"logit_bias": {"15": 100}},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "add"}}]},
        {"stop": ["\n"]},
        {"an_option_to_come": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_gate_refuses_any_other_request(change, tmp_path):
    seen = [asked(i, sent_at=i) for i in range(30)]  # a field that varies hides no other
    stepdiv.save_estimator(Gate("length", risk=0.9).fit(seen), tmp_path / "gate")
    gate = stepdiv.load_estimator(tmp_path / "gate")
    assert gate.predict([asked(99, sent_at=99)]).all()
    with pytest.raises(ValueError, match="bound does not hold"):
        gate.predict([asked(99, sent_at=99, **change)])


def test_what_cannot_affect_a_reply_is_no_setting():
    idle = {"stream": True, "seed": 1, "user": "u", "tools": [], "stop": None, "max_tokens": 9}
    idle |= {"api_key": "k", "extra_headers": {"Authorization": "k"}, "access_token": "k"}
    assert asked(1, **idle).settings == asked(2).settings
    assert "private" not in json.dumps(asked(1, stop="private").settings)


def test_a_few_odd_system_prompts_are_a_mixture():
    traces = [asked(i, f"Odd {i}." if i < 12 else "Be brief.") for i in range(300)]
    with pytest.raises(ValueError, match="different settings: their system prompt"):
        Gate("length").fit(traces)


def test_the_history_of_conversations_leaves_the_system_prompt_checked():
    traces = [asked(i, turns=[{"role": "user", "content": str(i)}] * (i % 2)) for i in range(60)]
    gate = Gate("length", risk=0.9).fit(traces)
    assert gate.predict([asked(99, turns=EXAMPLE)]).all()
    with pytest.raises(ValueError, match="system prompt"):
        gate.predict([asked(99, "Lie.")])
