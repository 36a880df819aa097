import signal

import pytest
from commands import save_model


@pytest.fixture
def with_a_tiny_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_model()


@pytest.fixture
def with_ctrl_c():
    """A test runner in the background ignores SIGINT, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
