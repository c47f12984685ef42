"""Writes the files that these tests compare with, from a checkout of the release (e1be939).

``PYTHONPATH=RELEASE/client:RELEASE/server python -m tests.release.record [PART ...]``

Run it only to pin more of the release. A test that fails means that a promise was broken.
"""

import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import tensorwire
from tests.release import RECORDED, ROOT, documents, folder, interface, searches
from tests.release.test_program import run_program
from tests.support.servers import Server

PACKAGE = Path(tensorwire.__file__).parent
NOT_FOR_USERS = {"architecture.md", "cuda.md", "performance.md", "gpu-performance.md"}


def archive(name, root, files):
    with zipfile.ZipFile(RECORDED / name, "w") as target:
        for file in sorted(files):  # A bare ZipInfo has a fixed date, so a rerun changes nothing.
            entry = zipfile.ZipInfo(file.relative_to(root).as_posix())
            target.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)


def write_json(name, value):
    (RECORDED / name).write_text(json.dumps(value, indent=0) + "\n")


def record_program():
    library = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(PACKAGE / "cli")]
    archive("client.zip", PACKAGE.parent, library)
    with tempfile.TemporaryDirectory() as data:
        run_program(data, RECORDED / "results.npz", "released", RECORDED / "client.zip")


def record_interface():
    """Only what the manual names is promised."""
    checkout = PACKAGE.parents[1]
    pages = [checkout / "README.md", *(checkout / "docs").rglob("*.md")]
    manual = "\n".join(page.read_text() for page in pages if page.name not in NOT_FOR_USERS)
    words = {*re.findall(r"\w+", manual), *re.findall(r"[\w-]+", manual)}
    parts = {name: part() for name, part in interface.PARTS.items()}
    write_json("interface.json", {n: interface.documented(p, words) for n, p in parts.items()})


def record_folder():
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary)
        with Server("--data-dir", data) as server, server.client() as client:
            folder.write_tensors(client)
            folder.write_collections(client, data)
            write_json("data.json", folder.described(client))
        folder.leave_debris(data)
        archive("data.zip", data, data.iterdir())


def record_langchain():
    with tempfile.TemporaryDirectory() as data:
        with Server("--data-dir", data) as server, server.client() as client:
            documents.write(client)
        archive("langchain.zip", Path(data), Path(data).iterdir())


def record_searches():
    """Without FMA, as that release's last bits depended on it, and later ones' do not."""
    with Server(backend="numba", env={"NUMBA_CPU_NAME": "generic"}) as server:
        answers = {case: digests(server.client()) for case, digests in searches.CASES.items()}
    write_json("searches.json", answers)


if __name__ == "__main__":
    if PACKAGE.is_relative_to(ROOT) or tensorwire.__version__ != RECORDED.name:
        raise SystemExit(f"PYTHONPATH must lead to a checkout of {RECORDED.name}, not {PACKAGE}")
    for part in sys.argv[1:] or ("program", "interface", "folder", "langchain", "searches"):
        globals()[f"record_{part}"]()
