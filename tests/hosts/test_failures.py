import pytest
from servers import chat_reply

from stepdiv import from_completion
from stepdiv.hosts import ServerFailure

CUT = ["12", " +", " 30"]
ERROR = {"code": 502, "message": "The provider went away"}
DELTA = {"type": "response.output_text.delta", "delta": "12", "logprobs": []}
FAILURES = {
    "an ending": (chat_reply(CUT, finish_reason="error"), "error"),
    "an abort": (chat_reply(CUT, finish_reason="abort"), "abort"),
    "no resources": (
        chat_reply(CUT, finish_reason="insufficient_system_resource"),
        "insufficient_system_resource",
    ),
    "a choice's error": ({"choices": [chat_reply(CUT)["choices"][0] | {"error": ERROR}]}, 502),
    "a reply's error": ({"error": ERROR}, 502),
    "a failed event": ([DELTA, {"type": "response.failed", "response": {"error": ERROR}}], 502),
    "an error event": ([DELTA, {"type": "error", **ERROR}], 502),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failure_with_http_200_has_no_trace(kind):
    reply, code = FAILURES[kind]
    with pytest.raises(ServerFailure) as raised:
        from_completion(reply)
    assert raised.value.code == code
    assert code != 502 or ERROR["message"] in str(raised.value)
