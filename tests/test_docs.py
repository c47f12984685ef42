"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest

import tensorwire

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, with_torch):
    found = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in found if ("import torch" in block) == with_torch]


@pytest.mark.parametrize(
    ("page", "with_torch"),
    [
        pytest.param(page, torch, id=f"{page.relative_to(ROOT)}", marks=[pytest.mark.slow] * torch)
        for page in PAGES
        for torch in (False, True)
        if blocks(page, torch)
    ],
)
def test_python_blocks_run(page, with_torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "tensorwire": tensorwire}
    with tensorwire.local(data_dir=tmp_path / "data") as client:
        for block in blocks(page, with_torch):
            names["client"] = client
            exec(compile(block, str(page), "exec"), names)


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
