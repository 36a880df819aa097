from pathlib import Path

import numpy as np
import pytest
import real
import tiny
from transformers import AutoModelForSequenceClassification

import stepdiv
from stepdiv import estimators as e
from stepdiv.estimators import Case
from stepdiv.estimators.models.case import assistant, user


def cases(count, seed):
    """A wrong step is made of other letters than a right one."""
    random, made, firsts = np.random.default_rng(seed), [], []
    for i in range(count):
        firsts.append(first := int(random.integers(3)) if i % 2 else -1)
        letters = ["xy" if 0 <= first <= step else "ab" for step in range(3)]
        steps = ["".join(random.choice(list(own), 8)) for own in letters]
        made.append(Case(f"Problem {seed} {i}", steps))
    return made, firsts


@pytest.fixture(scope="module")
def local():
    return tiny.local(cache=":memory:")


def trained(kind, local):
    seen, firsts = cases(40, 0)
    return kind(local).fit(*((seen[::2], seen[1::2]) if kind is e.RewardHead else (seen, firsts)))


@pytest.mark.parametrize("kind", [e.RegressionHead, e.ActivationRegressor, e.RewardHead])
def test_a_head_learns_and_is_stored(kind, local, tmp_path):
    head, (unseen, firsts) = trained(kind, local), cases(20, 1)
    right = [not 0 <= first <= step for first in firsts for step in range(3)]
    assert stepdiv.metrics.auroc(right, np.concatenate(head.by_step(unseen))) > 0.9
    assert stepdiv.metrics.auroc(right[2::3], head.whole(unseen)) > 0.9
    np.testing.assert_allclose(
        head.by_step([unseen[1].through(1)])[0], head.by_step(unseen)[1][:2], atol=1e-5
    )
    head.save(tmp_path / "head")
    np.testing.assert_equal(kind.load(tmp_path / "head", local).whole(unseen), head.whole(unseen))
    with pytest.raises(ValueError, match="another model"):
        kind.load(tmp_path / "head", tiny.local(seed=1))
    with pytest.raises(ValueError, match="size 32"):
        kind.load(tmp_path / "head", tiny.local(hidden_size=16), check_settings=False).whole(unseen)


def counted_model():
    return e.LocalModel(tiny.counted(), tiny.tokenizer())


def test_a_head_of_format_1_opens():
    path = Path(__file__).parent / "files" / "head-v1.safetensors"
    head, (unseen, firsts) = e.ActivationRegressor.load(path, counted_model()), cases(6, 1)
    assert (head.whole(unseen) > 0.5).tolist() == [first < 0 for first in firsts]
    with pytest.raises(ValueError, match="holds a ActivationRegressor"):
        e.RewardHead.load(path, counted_model())


def test_bad_training(local):
    seen, firsts = cases(4, 0)
    with pytest.raises(ValueError, match="call fit"):
        e.RegressionHead(local).whole(seen)
    with pytest.raises(ValueError, match="3 step_labels for 4"):
        e.RegressionHead(local).fit(seen, firsts[:3])
    with pytest.raises(ValueError, match="one class"):
        e.RegressionHead(local).fit(seen, [-1] * 4)
    with pytest.raises(ValueError, match="3 chosen and 1 rejected"):
        e.RewardHead(local).fit(seen[:3], seen[3:])


def test_self_certainty_is_that_of_a_real_models_trace():
    model, tokenizer = real.load()
    estimator, steps = (
        e.SelfCertainty(e.LocalModel(model, tokenizer, cache=":memory:")),
        ["2 + 3\n", "= 5\n"],
    )
    (trace,) = stepdiv.score(model, tokenizer, [[user("Add 2 and 3.")]], [steps])
    case = Case("Add 2 and 3.", steps)
    np.testing.assert_allclose(estimator.by_step([case])[0], trace.steps["self_certainty"], 1e-5)
    np.testing.assert_allclose(estimator.whole([case]), trace.tokens["self_certainty"].mean(), 1e-5)


def test_in_a_conversation_only_the_answers_count(local):
    turns = [assistant("Ann"), user("Where?"), assistant("in Rome")]
    (trace,) = stepdiv.score(local.model, local.tokenizer, ["A story.\n\nWho?"], [turns])
    case = Case("A story.", ["Ann", "in Rome"], ["Who?", "Where?"])
    np.testing.assert_allclose(
        e.SelfCertainty(local).by_step([case])[0], trace.steps["self_certainty"], 1e-5
    )


def test_a_reward_model_by_name(tmp_path):
    model = AutoModelForSequenceClassification.from_config(tiny.config(num_labels=1)).eval()
    for each, name in ((model, "reward"), (tiny.model(), "plain")):
        each.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    (found,) = e.RewardModel(str(tmp_path / "reward")).by_step([Case("Q", ["a", "b"])])
    for value, text in zip(found, ("a", "a\nb"), strict=True):
        inputs = tiny.tokenizer()(f"u>Q<eos>a>{text}<eos>", return_tensors="pt")
        assert value == pytest.approx(model(**inputs).logits.sigmoid().item(), abs=1e-6)
    with pytest.raises(ValueError, match="not a trained reward model"):
        e.RewardModel(str(tmp_path / "plain"))
