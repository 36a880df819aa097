"""A run sends its keys, and neither stores nor shows them. Every server is on loopback."""

import shutil
from pathlib import Path

import pytest
from server_runs import another_model, asked, error, generate, question, solve, stored_text
from servers import KEY, free_port, stand_in

pytestmark = pytest.mark.usefixtures("with_a_key")

FILES = Path(__file__).parent / "files"
SECRET = "Zq7made8up9secret0Xw"


@pytest.mark.parametrize(
    ("address", "argument"),
    [
        ("http://{host}", "api_key={}"),
        ("http://{host}", 'extra_headers={{"X-Custom": "Bearer {}"}}'),
        ("http://{host}", 'provider={{"order": ["a"], "apiKey": "{}"}}'),
        ("http://{host}", "api_base=https://example.invalid/v1?sig={}"),
        ("http://{host}", "metadata={{'token': '{}'}}"),
        ("http://me:{}@{host}", "min_p=0.1"),
        ("http://{host}?key={}", "min_p=0.1"),
    ],
)
def test_a_key_is_sent_and_never_stored_or_shown(address, argument):
    def answer(body):
        echo = f"{body.authorization} {body.path} {body} {SECRET[:9]}*** {KEY[-12:]}"
        return error(400, echo) if question(body) == "1+1?" else solve(body)

    with stand_in(answer) as (url, requests):
        for secret in (SECRET, SECRET + "rotated"):
            given = address.format(secret, host=url.removeprefix("http://"))
            summary = generate(given, "--engine-arg", argument.format(secret))
            assert summary["right"] == 5 and "[hidden]" in summary["skipped"][0]
            for private in (SECRET[:9], KEY[-12:], requests[-1].authorization.split()[1]):
                assert private not in f"{summary}{stored_text()}"
    first = requests[0]
    assert first.path.partition("?")[0] == "/v1/chat/completions"
    assert SECRET in f"{first}{first.path}" or first.authorization.startswith("Basic bWU6WnE3")


@pytest.mark.parametrize(
    "options",
    [
        ("--engine-arg", f"api-key={SECRET}"),
        ("--base-url", f"http://me:{SECRET}/x@127.0.0.1/v1"),
        ("--base-url", f"127.0.0.1/v1?key={SECRET}"),
    ],
)
def test_a_mistyped_option_is_not_quoted(options):
    with pytest.raises(ValueError, match=r"KEY=VALUE|address must be") as raised:
        generate(f"http://127.0.0.1:{free_port()}/v1", *options)
    assert SECRET not in str(raised.value)


def test_a_run_of_the_first_release_goes_on_and_loses_its_stored_key():
    """That release stored api_key=, and went on with 5 alternatives where it had asked for 20."""

    def answer(body):
        return error(400, "At most 5") if body.get("top_logprobs", 0) > 5 else solve(body)

    shutil.copytree(FILES / "server-run-v1", "run")
    assert SECRET in stored_text()
    options = "--top-logprobs", 20, "--engine-arg", f"api_key={SECRET}"
    with stand_in(another_model) as (url, _), pytest.raises(OSError, match="'other'"):
        generate(url, *options)
    with stand_in(answer) as (url, requests):
        assert generate(url, *options)["right"] == 6
    assert "0+0?" not in asked(requests) and SECRET not in stored_text()
