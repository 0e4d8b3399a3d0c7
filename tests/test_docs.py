"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import matplotlib
import pytest

import marglik
from marglik.interface.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A page whose examples go on from another's.
PREFACES = {"fit-inference.md": "mixed-models.md"}


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, capsys):
    matplotlib.use("Agg")
    preface = python_of(page.with_name(PREFACES[page.name])) if page.name in PREFACES else ""
    exec(f"{preface}\n{python_of(page)}", {})
    text = page.read_text("utf-8").replace("\\\n", "")
    for command in re.findall(r"^    (?:python3 -m uv run )?marglik (.*)", text, re.MULTILINE):
        capsys.readouterr()
        assert main(shlex.split(command)) == 0
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        linked = (page.parent / path if path else page).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert set(marglik.__all__) - {"__version__"} - set(listed) == set()
