"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))
ARGUMENTS = {"demo.py": ["pictures", "6"]}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, monkeypatch):
    text, module = page.read_text(encoding="utf-8"), ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, f"<{page.name}>", "exec"), vars(module))
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_example(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), *ARGUMENTS.get(script.name, [])])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out or any(Path().iterdir())


def test_the_guides_can_be_read_in_about_an_hour():
    for_reference = {"api", "architecture", "benchmarks", "papers"}
    guides = [page for page in (ROOT / "docs").rglob("*.md") if page.stem not in for_reference]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in guides) <= 16_000
