"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest

import tensorwire
from tests.support.both_ways import assert_same_answer
from tests.support.servers import Server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# What `make test` does not install.
EXTRAS = re.compile(r"import torch|from langchain")


def blocks(page, with_extras):
    found = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in found if bool(EXTRAS.search(block)) == with_extras]


@pytest.mark.parametrize(
    ("page", "with_extras"),
    [
        pytest.param(page, slow, id=f"{page.relative_to(ROOT)}", marks=[pytest.mark.slow] * slow)
        for page in PAGES
        for slow in (False, True)
        if blocks(page, slow)
    ],
)
def test_python_blocks_run(page, with_extras, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "tensorwire": tensorwire}
    with tensorwire.local(data_dir=tmp_path / "data") as client:
        for block in blocks(page, with_extras):
            names["client"] = client
            exec(compile(block, str(page), "exec"), names)


def test_the_first_example_runs_embedded_and_the_same_lines_run_on_a_server(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_BACKEND", "numpy")
    example, embedded, served = blocks(ROOT / "README.md", False)[0], {}, {}
    assert example.count("tensorwire.embedded()") == 1
    exec(example, embedded)
    with Server() as server:
        exec(example.replace(".embedded()", f".Client({server.address!r})"), served)
    assert_same_answer(vars(embedded["hits"]), vars(served["hits"]))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
