"""Runs the manual's Python examples, page by page."""

import functools
import re
from pathlib import Path

import pytest
from solutions import solutions
from transformers import AutoModelForCausalLM

import stepdiv

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, whole, tmp_path, monkeypatch, capsys):
    if not whole and page != "README.md":  # a model's first layers take the same calls
        shallow = functools.partial(AutoModelForCausalLM.from_pretrained, num_hidden_layers=2)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", shallow)
    monkeypatch.chdir(tmp_path)
    stepdiv.save(solutions(240), "run")
    exec("\n".join(EXAMPLES[page]), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
