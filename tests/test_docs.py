"""The manual's code runs, and its reference is complete."""

import re
import runpy
from pathlib import Path

import pytest

import optax_ranger as orx

ROOT = Path(__file__).parents[1]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


PAGES = [page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if code_in(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_in(page))
    assert runpy.run_path("page.py")["orx"] is orx


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: optax_ranger\.(\S+)", (ROOT / "docs/api.md").read_text(), re.M))
    public = {*orx.__all__, *(f"compat.{name}" for name in orx.compat.__all__)} - {"compat"}
    assert public <= listed


def test_the_readmes_links_lead_somewhere():
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert [target for target in targets if not (ROOT / target).exists()] == []
