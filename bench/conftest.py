"""The suites' options, their time budget, and the printing and recording of their results."""

import math
import time

import pytest
import summary
from racing import Race
from results_file import Results

RESULTS = pytest.StashKey[Results]()
SECONDS_FOR_OUR_OWN = 3
"""What the budget sets aside for each case still to come. The peers get the rest."""


def pytest_addoption(parser):
    add = parser.addoption
    add("--record", action="store_true", help="write the results to bench/results/")
    add("--deadline", type=float, default=math.inf, help="Unix time at which to start no more")
    add("--model", help="the model that generates: a name on the Hugging Face Hub, or a folder")
    add("--model-dtype", default="auto", help="its dtype; auto is bfloat16 on a GPU, else float32")
    add("--backend", default="auto", help="the backend that records it")
    add("--new-tokens", type=int, help="how many tokens it generates")
    add("--rounds", type=int, default=3, help="how many times it does so in each way")


def pytest_collection_finish(session):
    config = session.config
    results = Results(config.getoption("--record") and not config.getoption("--collect-only"))
    results.mark([item.name for item in session.items], "the run ended before this case did")
    config.stash[RESULTS] = results


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" or call.excinfo:
        item.config.stash[RESULTS].mark([item.name], call.excinfo and call.excinfo.exconly()[:300])
    return report


def pytest_runtest_setup(item):
    if time.time() > item.config.getoption("--deadline"):
        pytest.skip("the time budget was spent")


@pytest.fixture
def results(pytestconfig):
    return pytestconfig.stash[RESULTS]


@pytest.fixture
def race(benchmark, results, request):
    tests = request.session.items
    set_aside = SECONDS_FOR_OUR_OWN * (len(tests) - tests.index(request.node))
    return Race(benchmark, results.add, request.config.getoption("--deadline") - set_aside)


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash.get(RESULTS, None)
    if results and not config.getoption("--collect-only"):
        terminalreporter.write_line(summary.as_markdown(results.of_this_run()))
        if results.path:
            terminalreporter.write_line(f"Wrote {results.path}")
