"""Writes the files that these tests compare with, from a checkout of the release.

``PYTHONPATH=RELEASE/client:RELEASE/server python -m tests.release.record``

Run it only to pin more of the release. A test that fails means that a promise was broken.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import tensorwire
from tests.release import RECORDED, folder, interface, searches
from tests.release.test_client import run_program
from tests.support.servers import Server


def archive(name, root, files):
    with zipfile.ZipFile(RECORDED / name, "w") as target:
        for file in sorted(files):  # A bare ZipInfo has a fixed date, so a rerun changes nothing.
            entry = zipfile.ZipInfo(file.relative_to(root).as_posix())
            target.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)


def write_json(name, value):
    (RECORDED / name).write_text(json.dumps(value, indent=0) + "\n")


def main():
    package = Path(tensorwire.__file__).parent
    if package.is_relative_to(RECORDED.parents[2]) or tensorwire.__version__ != RECORDED.name:
        raise SystemExit(f"PYTHONPATH must lead to a checkout of {RECORDED.name}, not {package}")
    if not searches.has_fma():
        raise SystemExit("recording needs a CPU with fused multiply-add")
    archive("client.zip", package.parent, package.rglob("*.py"))
    write_json("interface.json", {name: list(part()) for name, part in interface.PARTS.items()})

    with tempfile.TemporaryDirectory() as temporary:
        run_program(Path(temporary, "program"), RECORDED / "results.npz")
        data = Path(temporary, "data")
        with Server("--data-dir", data) as server, server.client() as client:
            folder.write(client, data)
        archive("data.zip", data, data.iterdir())

    answers = {}
    for recording, (backend, variables) in searches.RECORDINGS.items():
        with Server(backend=backend, env=variables) as server, server.client() as client:
            for corpus in searches.CORPORA:
                answers[searches.label(recording, *corpus)] = searches.digests(client, *corpus)
    write_json("searches.json", answers)


if __name__ == "__main__":
    main()
