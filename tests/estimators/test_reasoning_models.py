"""What an `Endpoint` does for a reasoning model, on a stand-in server on loopback."""

import numpy as np
import pytest
from server_runs import asked, refusal
from servers import chat_reply, stand_in

from stepdiv import estimators as e

pytestmark = pytest.mark.usefixtures("with_a_key")


def reasoning_model(body):
    """It refuses what hosted ones do, and thinks for 300 tokens."""
    if "max_tokens" in body:
        return refusal("max_tokens", "Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return refusal("temperature", "Only the default (1) is supported.")
    if body.get("top_logprobs", 0) > 8:
        return refusal(None, "top_logprobs must be less than or equal to 8")
    thought = ["A", " confidence", " of", " 0", " would", " be", " harsh"]
    if body["max_completion_tokens"] < 300:
        return 200, chat_reply(
            thought, finish_reason="length", content="", reasoning="".join(thought)
        )
    reply = chat_reply(
        [*thought, "</think>", "\n", "Yes"], content="Confidence: 80", reasoning="".join(thought)
    )
    reply["choices"][0]["logprobs"]["content"][-1]["top_logprobs"] = [
        {"token": "Yes", "logprob": np.log(0.6)},
        {"token": "No", "logprob": np.log(0.2)},
    ]
    return 200, reply


def test_an_endpoint_learns_what_a_reasoning_model_takes():
    cases = [e.Case(question, ["4"]) for question in ("2 + 2?", "1 + 3?")]
    with stand_in(reasoning_model) as (url, requests):
        model = e.Endpoint("m", base_url=url, workers=1, extra_body={"reasoning_effort": "low"})
        with pytest.warns(UserWarning, match="refuses temperature"):
            assert e.Verbalized(model).whole(cases).tolist() == [0.8, 0.8]
        assert len(asked(requests)) == 4 and requests[-1]["reasoning_effort"] == "low"
        assert e.Judge(model, verdict="choice").whole(cases) == pytest.approx([0.75, 0.75])
        assert requests[-1]["top_logprobs"] == 8


@pytest.mark.parametrize(
    ("text", "expected"), [("A confidence of 0 would be", np.nan), ("Confidence: 70\nAs 2", 0.7)]
)
@pytest.mark.filterwarnings("ignore:.*cut off before")
def test_a_reply_that_is_cut_off_is_no_confidence_of_zero(text, expected):
    with stand_in(lambda _: (200, chat_reply([text], finish_reason="length"))) as (url, _):
        found = e.Verbalized(e.Endpoint("m", base_url=url)).whole([e.Case("2 + 2?", ["4"])])
    np.testing.assert_equal(found, [expected])
