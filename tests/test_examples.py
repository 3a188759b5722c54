"""The examples in the README, the docs, the docstrings and the notebooks run as written."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import matplotlib
import pytest

import hmmfix as hf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda path: path.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.py")), ids=lambda path: path.name)
def test_notebook(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    runpy.run_path(str(notebook), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [p for p in sorted(ROOT.glob("hmmfix/**/*.py")) if " >>> " in p.read_text()], ids=str
)
def test_docstrings(source):
    module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
    results = doctest.testmod(module)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+\.\w+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    names = [name for module in (hf, hf.dual, hf.plots) for name in module.__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []
