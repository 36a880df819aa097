"""Every server here is started by the test, on loopback."""

import json
import logging
import math
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import real
from PIL import Image
from servers import KEY, free_port, started

from stepdiv import estimators as e
from stepdiv.estimators import Case
from stepdiv.estimators.models.language_model import CutOff


def completion(text, top=None):
    entries = [{"token": token, "logprob": math.log(p)} for token, p in (top or {}).items()]
    logprobs = top and {"content": [entries[0] | {"top_logprobs": entries}]}
    return 200, {"choices": [{"message": {"content": text}, "logprobs": logprobs}]}


REPLIES = {
    "fine": completion(
        "It adds up.\nConfidence: 80", {" Yes": 0.3, "yes": 0.3, "No": 0.2, "I": 0.2}
    ),
    "evasive": completion("The", {"The": 0.98, "Yes": 0.001}),
    "interrupted": (
        200,
        {"choices": [{"message": {"content": "Confidence: 9"}, "finish_reason": "length"}]},
    ),
    "blank": completion(None),
    "rambling": completion("Who can say?"),
    "garbled": (200, "<html>"),
    "limited": (429, {"error": {"message": f"Slow down, {KEY}"}}),
    "locked": (401, {"error": {"message": f"Wrong key: {KEY}"}}),
}


@pytest.fixture
def server():
    """It answers by the first of its words that the request holds."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            made.requests.append((self.headers["Authorization"], json.loads(body)))
            word = next((word for word in made.replies if word in body), None)
            if word is None:
                over.wait()
                return
            status, reply = made.replies[word]
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        def log_message(self, *arguments):
            pass

    made, over = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    made.requests, made.replies = [], dict(REPLIES)
    made.options = {"base_url": f"http://127.0.0.1:{made.server_port}/v1", "api_key": KEY}
    threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
    yield made
    over.set()
    made.shutdown()
    made.server_close()


def cases(*words):
    return [Case(word, ["2 + 2 = 4"]) for word in words]


def test_failures_are_missing_with_a_count_and_finished_work_is_kept(server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    words = ("fine", "blank", "rambling", "garbled", "limited")
    judge = e.Judge(e.Endpoint("m", retries=1, cache=tmp_path / "c", **server.options))
    with pytest.warns(UserWarning, match="rate limit") as warned:
        np.testing.assert_equal(judge.whole(cases(*words)), [0.8] + [np.nan] * 4)
    assert judge.missing == {
        "the reply is empty": 1,
        "the reply states no confidence": 1,
        "the server's reply is not a chat completion": 1,
        "the rate limit was reached (HTTP 429: Slow down, [hidden])": 1,
    }
    assert [key for key, _ in server.requests] == [f"Bearer {KEY}"] * 6
    assert (
        KEY
        not in f"{caplog.text}{warned[0].message}{vars(judge.model)}{(tmp_path / 'c').read_bytes()}"
    )

    server.requests.clear()
    server.replies["limited"] = completion("Confidence: 10")
    again = e.Judge(e.Endpoint("m", cache=tmp_path / "c", **server.options))
    assert again.whole(cases("fine", "limited")).tolist() == [0.8, 0.1]
    assert len(server.requests) == 1


@pytest.mark.parametrize(("word", "verdict"), [("evasive", "choice"), ("interrupted", "number")])
def test_a_sliver_of_a_reply_is_not_a_verdict(server, word, verdict):
    with pytest.warns(UserWarning, match="lacks"):
        assert np.isnan(
            e.Judge(e.Endpoint("m", **server.options), verdict=verdict).whole(cases(word))
        )


def test_a_timeout(server):
    judge = e.Judge(e.Endpoint("m", timeout=0.2, retries=0, **server.options))
    with pytest.warns(UserWarning, match="1 because the request timed out"):
        assert np.isnan(judge.whole(cases("silent")))


def test_a_refused_key_stops_the_job_and_is_not_repeated(server):
    judge = e.Judge(e.Endpoint("m", workers=1, **server.options))
    with pytest.raises(ValueError, match="does not accept the API key") as raised:
        judge.whole(cases("fine", "locked"))
    assert KEY not in str(raised.value)
    assert raised.value.__context__ is None
    server.requests.clear()
    assert judge.whole(cases("fine")).tolist() == [0.8]
    assert not server.requests


def test_choices_come_from_log_probabilities_and_images_are_sent(server):
    judge = e.Judge(e.Endpoint("m", **server.options), verdict="choice")
    assert judge.whole([Case("fine", ["a"], images=[Image.new("L", (2, 2))])]) == pytest.approx(
        [0.75]
    )
    image, _ = server.requests[0][1]["messages"][0]["content"]
    assert image["image_url"]["url"].startswith("data:image/png;base64,")
    with pytest.warns(UserWarning, match="no log-probabilities"):
        assert np.isnan(judge.whole(cases("rambling")))


@pytest.mark.slow
def test_transformers_serve_gives_what_the_model_gives_here(tmp_path):
    pytest.importorskip("transformers.cli", reason="transformers 4 has another server")
    local = e.LocalModel(*real.load())
    port = free_port()
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", real.SMOL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--device", "cpu"]
    with started(command, tmp_path / "log", "running on"):
        served = e.Endpoint(real.SMOL, base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY)
        question = ["What is the capital of France?"]
        assert served.write(question, 8) == local.write(question, 8)
        assert "Paris" in served.write(question, 8)[0]
        for model in (served, local):
            assert [type(model.write(question, n)[0]) for n in (3, 16)] == [CutOff, str]
        # So small a model, cut off so soon, states no number.
        with pytest.warns(UserWarning, match="cut off before"):
            assert np.isnan(e.Judge(served, max_new_tokens=2).whole(cases("Add 2 and 2.")))
