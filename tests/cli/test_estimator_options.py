import json

import pytest
import tiny
from transformers import AutoModelForSequenceClassification
from typer.testing import CliRunner

from stepdiv.cli.app import app
from stepdiv.cli.estimator_options import ESTIMATORS, EstimatorLoader, EstimatorOptions


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    path = tmp_path_factory.mktemp("reward")
    AutoModelForSequenceClassification.from_config(tiny.config(num_labels=1)).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    monkeypatch.setattr(EstimatorLoader, "_load", lambda *arguments: tiny.local())


def test_each_name_makes_the_estimator_of_that_name(reward, tmp_path):
    options = EstimatorOptions("m", list(ESTIMATORS), reward_model=reward)
    made = EstimatorLoader(options, [], tmp_path / "cache").estimators()
    assert [each.name for each in made] == list(ESTIMATORS)


def test_a_study_takes_the_flag_that_it_asks_for(reward, tmp_path):
    rows = [{"problem": f"Q{i}", "steps": ["a", "b"], "label": i % 2 - 1} for i in range(4)]
    (tmp_path / "s.json").write_text(json.dumps(rows))
    command = ["study", "tags", str(tmp_path / "s.json"), "--existing", "--model", "m", "--json"]
    command += ["-o", str(tmp_path / "out"), "-e", "reward_model"]
    with pytest.raises(ValueError, match="as --reward-model"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    result = CliRunner().invoke(app, [*command, "--reward-model", reward], catch_exceptions=False)
    last = json.loads(result.stdout)["tables"][1]["rows"][-1]
    assert (last["confidence"], last["n"]) == ("untagged: reward_model", 4)
