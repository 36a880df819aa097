"""
`stepdiv serve` on the real vLLM, on loopback. It is run on demand, like test_vllm_engine.py.

STEPDIV_VLLM_ARGUMENTS may hold, as JSON, further arguments that vLLM needs on this machine.
"""

import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import real
from servers import free_port

import stepdiv

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]
KEY, TRACED = "made-up-for-this-test", {"extra_body": {"stepdiv": True}, "model": real.SMOL}
CHAT = [{"role": "user", "content": "List three fruits, one a line."}]
ARGUMENTS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 96, "max_num_seqs": 8}
ARGUMENTS |= {"async_scheduling": True} | json.loads(os.environ.get("STEPDIV_VLLM_ARGUMENTS", "{}"))
ECHO = "red fox\nblue owl\ngreen cat\n" * 3 + "red"


def command(*options):
    flags = [
        f"--{name}" + ("" if x is True else f"={json.dumps(x) if isinstance(x, dict) else x}")
        for name, x in ARGUMENTS.items()
    ]
    return [
        sys.executable,
        "-P",
        "-m",
        "stepdiv",
        "serve",
        real.SMOL,
        "--host",
        "127.0.0.1",
        *flags,
        *map(str, options),
    ]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    texts = [f"It is\n{i * i}" for i in range(12)]
    traces = stepdiv.score(
        *real.load(), [f"{i}?" for i in range(12)], texts, token_classes=["numbers"]
    )
    path = tmp_path_factory.mktemp("serve") / "classifier"
    stepdiv.save_estimator(stepdiv.CorrectnessClassifier().fit(traces, np.arange(12) < 6), path)
    return path


def drafts():
    method = {"method": "ngram", "prompt_lookup_max": 3}
    if importlib.metadata.version("vllm").startswith("0.31"):  # whose n-grams need the older runner
        method = {"method": "draft_model", "model": real.SMOL}
    return "--speculative-config", json.dumps(method | {"num_speculative_tokens": 3})


@pytest.fixture(scope="module", params=["plain", "drafts"])
def server(request, classifier):
    port, log = free_port(), classifier.with_name(f"{request.param}.log")
    arguments = command("--port", port, "--api-key", KEY, "--classifier-file", classifier)
    arguments += drafts() if request.param == "drafts" else ()
    with log.open("w") as file, subprocess.Popen(arguments, stdout=file, stderr=file) as process:
        try:
            while process.poll() is None and "startup complete" not in log.read_text():
                time.sleep(0.5)
            assert process.poll() is None, log.read_text()[-6000:]
            process.client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0
            )
            process.kind = request.param
            yield process
        finally:
            process.terminate()


plain_only = pytest.mark.parametrize("server", ["plain"], indirect=True)


def assert_as_scored(traces):
    ids = [t.prompt_ids for t in traces], [t.token_ids for t in traces]
    for trace, exact in zip(
        traces, stepdiv.score(*real.load(), *ids, token_classes=["numbers"]), strict=True
    ):
        assert trace.steps["text"] == exact.steps["text"]
        for table, name in (
            ("tokens", "entropy"),
            ("tokens", "self_certainty"),
            ("tokens", "logprob"),
            ("csd", "js"),
            ("sfc", "js"),
        ):
            np.testing.assert_allclose(
                getattr(trace, table)[name], getattr(exact, table)[name], atol=1e-3
            )


def assert_judged(traces, classifier):
    """A trace that was cut off has no probability."""
    expected = stepdiv.confidence(traces, stepdiv.load_estimator(classifier))
    np.testing.assert_allclose(np.array([t.meta["probability"] for t in traces], float), expected)


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_gets_its_exact_trace(server, classifier, stream):
    options = {"messages": CHAT, "n": 3, "seed": 1, "max_tokens": 8, "frequency_penalty": 0.5}
    traces = stepdiv.from_completion(
        server.client.chat.completions.create(**TRACED, **options, stream=stream)
    )
    untraced = server.client.chat.completions.create(model=real.SMOL, **options)
    assert [t.text for t in traces] == [choice.message.content for choice in untraced.choices]
    assert "stepdiv" not in untraced.model_dump_json() and len({t.text for t in traces}) > 1
    assert_as_scored(traces)
    assert_judged(traces, classifier)


def test_several_prompts_and_a_stop_string(server):
    prompts = ["One\nTwo\nThree\n", "1. Eggs\n2. Milk\n3."]
    reply = server.client.completions.create(
        **TRACED, prompt=prompts, n=2, seed=0, max_tokens=12, temperature=0.3, stop=["Five", "5"]
    )
    traces = stepdiv.from_completion(reply)
    assert [t.prompt for t in traces] == [prompt for prompt in prompts for _ in range(2)]
    assert all(t.text.startswith(x.text) for t, x in zip(traces, reply.choices, strict=True))
    assert_as_scored(traces)


def test_each_kind_of_end_among_several_requests(server, classifier):
    def ask(options):
        options = {"prompt": ECHO, "temperature": 0, "max_tokens": 12} | options
        more = {"stepdiv": True, "stop_token_ids": options.pop("ids", [])}
        reply = server.client.completions.create(model=real.SMOL, **options, extra_body=more)
        return stepdiv.from_completion(reply)[0]

    ends = [{"stop": ["e o", "Here is a whole sentence."]}, {"max_tokens": 6}, {"ids": [2644]}]
    with ThreadPoolExecutor(3) as pool:
        traces = list(pool.map(ask, ends))
    assert [(trace.text, trace.finish_reason) for trace in traces] == [
        (" fox\nblue owl", "stop"),
        (" fox\nblue owl\ngreen", "length"),
        (" fox\nblue owl\ngreen cat", "stop"),
    ]
    assert_as_scored(traces)
    assert_judged(traces, classifier)
    assert [trace.meta["probability"] is None for trace in traces] == [False, True, False]
    if server.kind == "drafts":
        metrics = server.client.get(str(server.client.base_url.join("/metrics")), cast_to=str)
        accepted = r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)"
        assert float(re.search(accepted, metrics, re.M)[1]) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_gets_its_exact_trace(server, stream):
    options = {"input": CHAT, "temperature": 0, "max_output_tokens": 8}
    reply = server.client.responses.create(**TRACED, **options, stream=stream)
    (trace,) = stepdiv.from_completion(reply)
    untraced = server.client.responses.create(model=real.SMOL, **options)
    assert trace.text == untraced.output_text and "stepdiv" not in untraced.model_dump_json()
    assert trace.finish_reason == "length" and trace.meta["probability"] is None
    assert_as_scored([trace])


@plain_only
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": CHAT}),
        ("/v1/chat/completions/batch", {"messages": [CHAT]}),
        ("/invocations", {"messages": CHAT}),
        ("/tokenize", {"messages": CHAT}),
    ],
)
def test_a_route_that_is_not_traced_says_so(server, path, body):
    url, body = str(server.client.base_url.join(path)), body | {"model": real.SMOL, "max_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="does not trace this route"):
        server.client.post(url, body=body | {"stepdiv": True}, cast_to=object)
    assert "error" not in server.client.post(url, body=body, cast_to=object)


@plain_only
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_vllms_own_log_probabilities(server, api):
    options = {"model": real.SMOL, "max_tokens": 12, "temperature": 1.5, "seed": 2}
    options["extra_body"] = {"return_token_ids": True}
    if api == "chat":
        reply, prompt = (
            server.client.chat.completions.create(
                **options, messages=CHAT, logprobs=True, top_logprobs=3
            ),
            CHAT,
        )
    else:
        reply, prompt = (
            server.client.completions.create(**options, prompt="One, two,", logprobs=3, echo=True),
            "One, two,",
        )
    (trace,) = stepdiv.from_completion(reply)
    (exact,) = stepdiv.score(*real.load(), [prompt], [trace.token_ids], confidence_k=3)
    assert trace.settings["top_k"] == 3
    for name in ("logprob", "margin", "top_k_confidence"):
        known = ~np.isnan(trace.tokens[name])
        np.testing.assert_allclose(trace.tokens[name][known], exact.tokens[name][known], atol=1e-3)
        assert known.any()


@plain_only
def test_the_manuals_example(server, classifier):
    page, names = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text(), {}
    example = re.findall(r"```py\n(.*?)```", page, re.S)[1].replace("Qwen/Qwen3-8B", real.SMOL)
    example = example.replace("http://localhost:8000/v1", str(server.client.base_url))
    exec(example.replace("KEY", KEY), names)
    assert_judged([names["trace"]], classifier)
    assert_as_scored([names["trace"]])


@plain_only
def test_what_is_refused(server):
    stranger = server.client.with_options(api_key="another")
    with pytest.raises(openai.AuthenticationError):
        stranger.get("stepdiv", cast_to=object)
    with pytest.raises(openai.AuthenticationError):
        stranger.completions.create(**TRACED, prompt="a")
    with pytest.raises(openai.BadRequestError, match="beam search"):
        server.client.completions.create(
            model=real.SMOL, prompt="a", extra_body={"stepdiv": True, "use_beam_search": True}
        )
    server.client.completions.create(
        model=real.SMOL, prompt="a", max_tokens=2, extra_body={"vllm_xargs": {"stepdiv": "mine"}}
    )
    assert server.client.get("stepdiv", cast_to=object)["rows_in_use"] == 0


@plain_only
def test_generate_takes_exact_traces(server, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nWhat is 2 + 2?,4")
    arguments = [
        "generate",
        tmp_path / "a.csv",
        "--model",
        real.SMOL,
        "-o",
        tmp_path / "run",
        "--max-new-tokens",
        "9",
    ]
    arguments += ["--base-url", str(server.client.base_url)]
    subprocess.run(
        [sys.executable, "-P", "-m", "stepdiv", *arguments],
        env=os.environ | {"OPENAI_API_KEY": KEY},
        check=True,
    )
    assert_as_scored(stepdiv.load(tmp_path / "run"))


def test_many_clients_of_which_some_leave(server):
    import psutil

    def ask(i):
        prompt, leaves = f"Count on from {i}:\n{i}\n", i % 5 == 0
        options = {
            "prompt": prompt,
            "max_tokens": 60 if leaves else 6,
            "stream": leaves or i % 2 == 0,
        }
        reply = server.client.completions.create(**TRACED, **options, seed=i)
        if leaves:
            next(reply), reply.close()
            return None
        (trace,) = stepdiv.from_completion(reply)
        assert trace.prompt == prompt
        return trace

    def megabytes():
        while server.client.get("stepdiv", cast_to=object)["rows_in_use"]:
            time.sleep(0.1)
        parent = psutil.Process(server.pid)
        return sum(x.memory_info().rss for x in (parent, *parent.children(recursive=True))) / 1e6

    with ThreadPoolExecutor(16) as pool:
        traces, warm = [*pool.map(ask, range(50))], megabytes()
        traces, after = [*traces, *pool.map(ask, range(50, 200))], megabytes()
    print(f"{warm:.0f} MB after 50 requests, {after:.0f} after 200")
    assert after - warm < 50 and traces.count(None) == 40
    assert_as_scored([*filter(None, traces)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data-parallel-size", 2), "data parallelism"),
        (("--steps", "sentence"), "its steps is 'sentence'"),
    ],
)
def test_what_cannot_be_right_does_not_start(classifier, options, message):
    done = subprocess.run(
        command("--classifier-file", classifier, *options),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1 and message in done.stderr
