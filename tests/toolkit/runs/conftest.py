import pytest
from commands import save_model


@pytest.fixture
def with_a_tiny_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_model()
