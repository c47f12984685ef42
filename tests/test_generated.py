"""The checked-in code that `make generate` writes is fresh."""

import subprocess
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from scripts import signatures
from tensorwire.v1 import collection_pb2, compute_pb2, store_pb2, tensor_pb2
from tensorwire.wire.schema import METHODS, OPS
from tensorwire_server.ops import registry

ROOT = Path(__file__).parents[1]


def without_json_names(file):
    """protoc adds them to a descriptor set, and leaves them out of generated code."""
    for message in file.message_type:
        for field in message.field:
            field.ClearField("json_name")
    return file


def test_messages_are_those_of_the_protos(tmp_path):
    protos = map(str, (ROOT / "protos").rglob("*.proto"))
    assert not protoc.main(["protoc", f"-I{ROOT / 'protos'}", f"-o{tmp_path / 'set'}", *protos])
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    checked_in = [
        module.DESCRIPTOR for module in (collection_pb2, compute_pb2, store_pb2, tensor_pb2)
    ]
    assert {file.name: without_json_names(file) for file in compiled} == {
        file.name: FileDescriptorProto.FromString(file.serialized_pb) for file in checked_in
    }


@pytest.mark.slow
def test_pinned_generator_writes_the_same_files(tmp_path):
    python = ROOT / ".venv-generator/bin/python"
    subprocess.run([python, ROOT / "scripts/generate.py", tmp_path], check=True)
    fresh, checked_in = (
        {path.name: path.read_text() for path in (folder / "tensorwire/v1").glob("*_pb2*")}
        for folder in (tmp_path, ROOT / "client")
    )
    assert fresh == checked_in


def test_the_signatures_are_those_of_the_protos():
    assert signatures.PATH.read_text() == signatures.text()


def test_each_op_has_an_rpc_a_plan_a_method_an_example_and_a_reference():
    from tensorwire import Client

    others = {"run", "pipeline", "get_server_info"}
    rpcs = {name for name, method in METHODS.items() if "Compute" in method.service} - others
    assert rpcs == set(OPS) == set(registry.planners()) == {op for op, _ in registry.examples()}
    reference = "".join(page.read_text() for page in (ROOT / "docs/ops").glob("*.md"))
    for op in OPS:
        assert callable(getattr(Client, op))
        assert f"{op}(" in reference
