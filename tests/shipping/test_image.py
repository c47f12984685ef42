"""The CPU image, built from the real Dockerfile."""

import shutil

import numpy as np
import pytest
import trustme

import tensorwire
from tests.shipping.commands import attempt, run
from tests.shipping.images import ContainedServer, Container

pytestmark = pytest.mark.slow

TOKEN = "image-token"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield Container(folder)
    shutil.rmtree(folder)  # Over a gigabyte.


def files_outside_volumes(container):
    return run("find", container.root, "-type", "f", "-printf", r"%p %s %T@\n").splitlines()


def check_configuration(container):
    assert "TENSORWIRE_LISTEN=0.0.0.0:50051" in container.config["Env"]
    assert list(container.config["ExposedPorts"]) == ["50051/tcp"]
    assert not any("ANONYMOUS" in line or "TOKEN" in line for line in container.config["Env"])
    for left_behind in ("source", "run/secrets/pip-ca", "usr/bin/cc", "usr/bin/gcc"):
        assert not (container.root / left_behind).exists()


def check_first_start(container, corpus):
    with (
        ContainedServer(container, TENSORWIRE_TOKEN=TOKEN) as server,
        server.client(token=TOKEN) as client,
    ):
        assert server.inner_process().uids().effective == 10001
        assert run(*server.health_check()) == "SERVING\n"
        assert client.info().backend == "numba"
        assert client.cos_sim([3.0, 4.0], [4.0, 3.0]).similarity == pytest.approx(24 / 25)
        client.put("corpus", corpus, persistent=True)
        with server.client() as stranger, pytest.raises(tensorwire.UnauthenticatedError):
            stranger.info()
        assert server.terminate() == 0
    assert "compiling" in server.log
    assert attempt(*server.health_check()).returncode == 1


def check_restart_with_tls(container, corpus):
    authority = trustme.CA()
    for_server, for_client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    authority.cert_pem.write_to_path(container.secrets / "ca.pem")
    for_server.private_key_and_cert_chain_pem.write_to_path(container.secrets / "me.pem")
    tls = tensorwire.TLS(
        authority.cert_pem.bytes(),
        for_client.cert_chain_pems[0].bytes(),
        for_client.private_key_pem.bytes(),
    )
    with (
        ContainedServer(
            container,
            TENSORWIRE_TLS_CERT="/secrets/me.pem",
            TENSORWIRE_TLS_KEY="/secrets/me.pem",
            TENSORWIRE_TLS_CLIENT_CA="/secrets/ca.pem",
        ) as server,
        server.client(tls=tls) as client,
    ):
        assert "compiling" not in server.log
        assert run(*server.health_check()) == "SERVING\n"
        found = client.knn(corpus[-1], "corpus", 3)
        assert server.terminate() == 0
    distances = np.linalg.norm(corpus.astype(np.float64) - corpus[-1], axis=1)
    assert found.indices.tolist() == np.argsort(distances)[:3].tolist()


def test_the_image_serves_stops_and_restarts_with_its_data_and_kernels(container, rng):
    """One test, so that parallel workers do not each build the image."""
    corpus = rng.standard_normal((300, 16), np.float32)
    check_configuration(container)
    run(*container.command("true"))  # buildah makes its mount points.
    before = files_outside_volumes(container)
    check_first_start(container, corpus)
    check_restart_with_tls(container, corpus)
    # buildah cannot make the root read-only, so see that it did not need to be written.
    assert files_outside_volumes(container) == before
