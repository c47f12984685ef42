"""Runs the code blocks of a page of the manual in order, as a reader would.

It imports only the standard library, so that any environment can run it as ``python manual.py``,
which runs the README's examples in the current folder.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
# A `text` block right after a shell block is what that prints into a pipe.
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```(?:\n\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
# Packages that `make test` does not install.
EXTRAS = re.compile(r"import torch|from langchain")
PORTS = "50051", "50052", "50061", "9090", "8786", "8787"
OTHER_HOSTS = re.compile(r"\b(0\.0\.0\.0|10\.0\.0\.1)\b")

# A reader leaves a server running in a terminal of its own, and stops one writer before the next.
PRELUDE = r"""
set -e
in_background() {
    local log=$(mktemp -p .)
    command "$@" > "$log" 2>&1 < /dev/null &
    until grep -q -e 'serving on' -e 'Scheduler at' -e 'Registered to' "$log"; do
        kill -0 $! || { cat "$log" >&2; return 1; }
        sleep 0.05
    done
}
dask() { in_background dask "$@"; }
tensorwire-server() {
    if [[ $* == *--read-only* ]]; then in_background tensorwire-server "$@"; return; fi
    if [[ $writer ]]; then kill $writer; wait $writer; fi
    in_background tensorwire-server "$@"
    writer=$!
}
"""


class Block(NamedTuple):
    language: str
    source: str
    shown: str | None


def blocks(page):
    return [Block(*match.groups()) for match in BLOCK.finditer(page.read_text("utf-8"))]


def free_ports():
    """One for each port that the manual names."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
        return {port: str(s.getsockname()[1]) for port, s in zip(PORTS, sockets, strict=True)}


@contextlib.contextmanager
def shell(variables):
    """Gives a function that runs a script in one lasting bash, and returns its output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    kept = {k: v for k, v in os.environ.items() if not k.startswith("TENSORWIRE_")}
    script, output = Path(".block.sh"), Path(".block.out")
    with subprocess.Popen(
        ["bash"],
        env=kept | {"PATH": path} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as bash:

        def run_script(source):
            script.write_text(source, "utf-8")
            print(f". ./{script} > {output} < /dev/null; echo", file=bash.stdin, flush=True)
            assert bash.stdout.readline(), f"this failed:\n{source}"
            return output.read_text("utf-8")

        try:
            run_script(PRELUDE)
            yield run_script
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)


def run(chosen, names, variables):
    """Each Python block starts with ``names``. Addresses move to free ports of loopback."""
    ports, defined = free_ports(), {}
    with shell({"TENSORWIRE_LISTEN": f"127.0.0.1:{ports['50051']}"} | variables) as run_script:
        for block in chosen:
            source = OTHER_HOSTS.sub("127.0.0.1", block.source)
            source = re.sub(
                r"(?:(?<=:)|(?<=--port ))\d+\b", lambda n: ports.get(n[0], n[0]), source
            )
            if block.language == "python":
                defined.update(names)
                exec(source, defined)
            else:
                printed = run_script(source)
                assert block.shown in (None, printed), f"{source}printed:\n{printed}"


def readme_examples():
    """All but the commands that install, which come first, and the comparison with PyTorch."""
    return [block for block in blocks(README)[1:] if not EXTRAS.search(block.source)]


if __name__ == "__main__":
    run(examples := readme_examples(), {}, {})
    print(len(examples), "blocks ran")
