"""The Compose files and Kubernetes manifests, checked with no engine and no cluster."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tensorwire_server.main import main
from tensorwire_server.rpc.health import LIVENESS
from tests.shipping.commands import ROOT, attempt, run

DOCKER = ROOT / "docker"
MANIFESTS = sorted((DOCKER / "kubernetes").glob("*.yaml"))
OPTIONS = {option.envvar: option for option in main.params}
TOKEN = {"TENSORWIRE_TOKEN": "compose-token"}


def services(file, *flags):
    """Those that would start, as Compose understands them."""
    config = run("docker-compose", "--file", file, *flags, "config", "--format=json", env=TOKEN)
    return json.loads(config)["services"]


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(DOCKER.glob("compose*.yaml")), ids=lambda file: file.name)
def test_a_compose_file_is_valid_and_needs_a_token(file):
    for service in services(file, "--profile=*").values():
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        if not service.get("entrypoint"):
            flags = main.make_context("tensorwire-server", service.get("command") or []).params
            assert service["environment"] == TOKEN
            (data,) = (volume for volume in service["volumes"] if volume["target"] == "/data")
            assert data.get("read_only", False) == flags["read_only"] == flags["follow"]
    assert "TENSORWIRE_TOKEN" in attempt("docker-compose", "--file", file, "config").stderr


@pytest.mark.slow
def test_compose_asks_for_a_gpu_only_in_its_profile():
    assert list(services(DOCKER / "compose.yaml")) == ["cpu"]
    gpu = services(DOCKER / "compose.yaml", "--profile=gpu")["gpu"]
    assert "cuda" in gpu["build"]["args"]["EXTRAS"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.slow
def test_the_manifests_fit_the_schemas_of_kubernetes():
    validator = Path(sys.executable).with_name("kubernetes-validate")
    # It only warns of a kind that it has no schema for.
    assert run(validator, "--strict", *MANIFESTS).count("passed for resource") == len(MANIFESTS)


@pytest.mark.parametrize("name", ["tensorwire", "tensorwire-writer"])
def test_the_manifests_fit_the_server_and_each_other(name):
    manifests = [yaml.safe_load(manifest.read_text()) for manifest in MANIFESTS]
    kinds = {m["kind"]: m for m in manifests if m["metadata"]["name"] in (name, "tensorwire-data")}
    spec = kinds["Deployment" if name == "tensorwire" else "StatefulSet"]["spec"]
    pod, service = spec["template"], kinds["Service"]["spec"]
    (container,) = pod["spec"]["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}

    assert env.keys() <= OPTIONS.keys()
    assert "secret" in mounts[env["TENSORWIRE_TOKEN_FILE"].removesuffix("/token")]
    claim = kinds["PersistentVolumeClaim"]["metadata"]["name"]
    assert mounts["/data"]["persistentVolumeClaim"]["claimName"] == claim
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert env["TENSORWIRE_HEALTH_LISTEN"] == f"0.0.0.0:{container[probe]['grpc']['port']}"
        asked = container[probe]["grpc"].get("service", "")
        assert asked == ("" if probe == "readinessProbe" else LIVENESS)
    grace_period = OPTIONS["TENSORWIRE_GRACE_PERIOD"].default
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod["spec"]["terminationGracePeriodSeconds"] > pause + grace_period
    assert service["selector"] == pod["metadata"]["labels"]
    follows = env.get("TENSORWIRE_READ_ONLY") == env.get("TENSORWIRE_FOLLOW") == "1"
    assert follows == mounts["/data"]["persistentVolumeClaim"].get("readOnly", False)
    if name == "tensorwire":
        assert (follows, service["clusterIP"]) == (True, "None")
    else:
        assert (follows, spec["replicas"], spec["serviceName"]) == (False, 1, name)


def test_the_gpu_patch_fits_the_deployment_and_names_cuda():
    files = (DOCKER / "kubernetes/deployment.yaml", DOCKER / "kubernetes-gpu.yaml")
    pods = (yaml.safe_load(file.read_text())["spec"]["template"]["spec"] for file in files)
    (base,), (patch,) = (pod["containers"] for pod in pods)
    assert patch["name"] == base["name"]
    assert patch["env"] == [{"name": "TENSORWIRE_BACKEND", "value": "cuda"}]
    assert patch["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (DOCKER / "Dockerfile").read_text()
