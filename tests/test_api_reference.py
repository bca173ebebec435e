"""The API reference lists the public names, each once, and no others."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("optcontrol", "learning_laws", "optical_flow")


def listed():
    """By module, the names in the first column of the tables under its heading."""
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    _, *parts = re.split(r"^## `(.+)`$", text, flags=re.MULTILINE)
    return {
        module: re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", body, re.MULTILINE)))
        for module, body in zip(parts[::2], parts[1::2], strict=True)
    }


def exporting():
    for package in PACKAGES:
        for path in sorted((ROOT / package).rglob("*.py")):
            if re.search(r"^__all__\b", path.read_text(encoding="utf-8"), re.MULTILINE):
                yield ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
                    ".__init__"
                )


@pytest.mark.parametrize("name", listed())
def test_a_section_lists_what_its_module_exports(name):
    module = import_module(name)
    assert sorted(listed()[name]) == sorted(module.__all__)
    assert [each for each in module.__all__ if not hasattr(module, each)] == []


@pytest.mark.parametrize("name", list(exporting()))
def test_a_module_has_a_section_unless_its_package_exports_all_its_names(name):
    section = name if name in listed() else name.partition(".")[0]
    assert set(import_module(name).__all__) <= set(listed()[section])
