"""Derives the typed methods of the sync client and of pipelines from the async client's."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import tensorwire

METHODS = Path(__file__).parents[1] / "client" / "tensorwire" / "methods"


def sync_twin(text: str) -> str:
    text = re.sub(r"\(await (self\.\w+\([^()]*\))\)", r"\1", text)
    text = re.sub(r"\b(async|await) ", "", text)
    return re.sub(r"\bAsync(?=[A-Z])", "Sync", text.replace(".async_", ".sync_"))


def pipeline_twin(text: str) -> str:
    """The ops with no timeout of their own, and with a `Value` for each array that they give."""
    text = sync_twin(text).replace("SyncOps", "PipelineOps")
    text = re.sub(r"(\*,\s+)?timeout: float \| None = None,?(?=\s*\))", "", text)
    text = re.sub(r"\s+timeout(: float \| None)?,", "", text)

    def returned(match: re.Match[str]) -> str:
        name = match[1]
        if name in ("Array", "Floats", "NDArray"):
            return "-> Value:"
        count = len(getattr(tensorwire, name).__parameters__)
        return f"-> {name}[{', '.join(['Value'] * count)}]:"

    text = text.replace("-> dict[str, Array]:", "-> dict[str, Value]:")
    text = re.sub(r"-> ([A-Z]\w+)(\[.*\])?:", returned, text)
    return text.replace("\n\n\nclass ", "\nfrom tensorwire.values import Value\n\n\nclass ", 1)


def derive(source: Path, twin: Callable[[str], str]) -> str:
    header = f'"""Derived from {source.name} by `make generate`. Do not edit."""'
    text = twin(re.sub(r'\A""".*?"""', header, source.read_text(), flags=re.DOTALL))
    for step in (["check", "--select=F401,I", "--fix-only"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *step, "--stdin-filename", str(source)]
        text = subprocess.run(ruff, input=text, text=True, capture_output=True, check=True).stdout
    return text


def twins() -> dict[Path, str]:
    """Each derived file, and the text that it should have."""
    sources = sorted(METHODS.glob("async_*.py"))
    derived = {s.with_name(s.name.removeprefix("a")): derive(s, sync_twin) for s in sources}
    return derived | {METHODS / "pipeline_ops.py": derive(METHODS / "async_ops.py", pipeline_twin)}


if __name__ == "__main__":
    for path, text in twins().items():
        path.write_text(text)
