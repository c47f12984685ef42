"""Builds and runs the real Dockerfile with buildah, which needs root but no engine or registry."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil

from tests.shipping.commands import ROOT, run
from tests.support.servers import Server

BASE = ROOT / "build/debian-base.tar"


def base_archive():
    """Debian with Python, in place of the registry's image. It is kept for the next run."""
    if not BASE.exists():
        BASE.parent.mkdir(exist_ok=True)
        partial = BASE.with_suffix(".partial.tar")
        packages = "--include=python3,python3-venv,ca-certificates"
        run("mmdebstrap", "--quiet", "--variant=minbase", packages, "bookworm", partial)
        partial.rename(BASE)
    return BASE


class Container:
    """A container of a newly built image, with all its storage under ``folder``."""

    def __init__(self, folder, *build_flags):
        self.buildah = [
            *("buildah", "--storage-driver=vfs"),
            *(f"--root={folder / 'storage'}", f"--runroot={folder / 'state'}"),
        ]
        empty = run(*self.buildah, "from", "scratch").strip()
        run(*self.buildah, "add", empty, base_archive())
        run(*self.buildah, "commit", "--rm", empty, "localhost/base")
        authorities = os.environ.get("PIP_CERT")
        run(
            *(*self.buildah, "build", "--isolation=chroot", "--pull-never", *build_flags),
            # The OCI format has no health check.
            *("--format=docker", "--build-arg=BASE_IMAGE=localhost/base"),
            *([f"--secret=id=pip-ca,src={authorities}"] if authorities else []),
            *("--tag=localhost/tensorwire", f"--file={ROOT / 'docker/Dockerfile'}", ROOT),
        )
        image = run(*self.buildah, "inspect", "--type=image", "localhost/tensorwire")
        self.config = json.loads(image)["Docker"]["config"]
        self.name = run(*self.buildah, "from", "--pull-never", "localhost/tensorwire").strip()
        self.root = Path(run(*self.buildah, "mount", self.name).strip())
        # Mounted at /secrets. buildah itself keeps the image's volumes from one run to the next.
        self.secrets = folder / "secrets"
        self.secrets.mkdir()

    def command(self, *words, **variables):
        """What runs ``words`` as the image's user, with its environment and ``variables``."""
        return [
            *(*self.buildah, "run", "--isolation=chroot", f"--volume={self.secrets}:/secrets:ro"),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *(self.name, "--", *words),
        ]


class ContainedServer(Server):
    """The image's entry point. It shares this machine's network, so it listens on loopback."""

    def __init__(self, container, **variables):
        self.container = container
        self.variables = variables
        super().__init__(stdin=subprocess.DEVNULL)

    def command(self, listen, backend, flags):
        addresses = {"TENSORWIRE_LISTEN": listen, "TENSORWIRE_HEALTH_LISTEN": listen}
        entry_point = self.container.config["Entrypoint"]
        return self.container.command(*entry_point, **addresses, **self.variables)

    def health_check(self):
        """The image's own check, told of the port that was picked."""
        form, *words = self.container.config["Healthcheck"]["Test"]
        assert form == "CMD"
        address = re.search(r"health on (\S+)", self.log)[1]
        return self.container.command(*words, TENSORWIRE_HEALTH_LISTEN=address, **self.variables)

    def inner_process(self):
        """buildah passes on no signal, so they go to the server itself."""
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        (server,) = (each for each in descendants if each.name().startswith("tensorwire"))
        return server

    def terminate(self):
        """Gives the exit status after SIGTERM."""
        self.inner_process().send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        if self.process.poll() is None:
            for each in reversed(psutil.Process(self.process.pid).children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        super().kill()
