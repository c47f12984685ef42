"""Derives the sync client's typed methods from the async client's."""

import re
import subprocess
import sys
from pathlib import Path

METHODS = Path(__file__).parents[1] / "client" / "tensorwire" / "methods"


def derive(source: Path) -> str:
    """The text of the sync twin of ``source``."""
    header = f'"""Derived from {source.name} by `make generate`. Do not edit."""'
    text = re.sub(r'\A""".*?"""', header, source.read_text(), flags=re.DOTALL)
    text = re.sub(r"\(await (self\.\w+\([^()]*\))\)", r"\1", text)
    text = re.sub(r"\b(async|await) ", "", text)
    text = text.replace(".async_", ".sync_")
    text = re.sub(r"\bAsync(?=[A-Z])", "Sync", text)
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(source)]
    return subprocess.run(formatter, input=text, text=True, capture_output=True, check=True).stdout


def twins() -> dict[Path, str]:
    """Each derived file, and the text that it should have."""
    sources = sorted(METHODS.glob("async_*.py"))
    return {source.with_name(source.name.removeprefix("a")): derive(source) for source in sources}


if __name__ == "__main__":
    for path, text in twins().items():
        path.write_text(text)
