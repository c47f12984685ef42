"""Every place in a request that can name something stored, found from the descriptors alone."""

import importlib
import pkgutil
from dataclasses import dataclass

from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor, MethodDescriptor

import tensorwire.v1

# A string is taken for a name unless it is listed here, so a new one is tested by default.
NO_NAMES = (
    *("if_version", "StepOutput.name", "fields", "Filter.field", "Column.name", "strings"),
    *("Field.name", "DropFieldRequest.name"),
    *("Boost.field", "match", "group_by", "text", "FacetRowsRequest.field"),
    "KeywordSearchRowsRequest.field",
)


def rpcs():
    """Of every service in the protos, whether or not the client and the server know of it."""
    names = [each.name for each in pkgutil.iter_modules(tensorwire.v1.__path__)]
    modules = [importlib.import_module(f"tensorwire.v1.{n}") for n in names if n.endswith("_pb2")]
    services = [each for m in modules for each in m.DESCRIPTOR.services_by_name.values()]
    return [method for service in services for method in service.methods]


@dataclass(frozen=True)
class Slot:
    rpc: MethodDescriptor
    # From the request down to the string.
    fields: tuple[FieldDescriptor, ...]

    def __str__(self):
        return ".".join([self.rpc.name, *(field.name for field in self.fields)])

    @property
    def holders(self):
        """The types of the messages on the way that have a name of their own."""
        kinds = [field.containing_type for field in self.fields]
        return {kind.name for kind in kinds if any(map(_is_name, kind.fields))}

    def request(self, name, others):
        """Has ``name`` in this slot, and the name ``others`` in the slots beside it."""
        request = message = message_factory.GetMessageClass(self.rpc.input_type)()
        for field in self.fields[:-1]:
            _fill(message, others)
            message = getattr(message, field.name)
            message = message.add() if hasattr(message, "add") else message
        _fill(message, others)
        setattr(message, self.fields[-1].name, name)
        return request


def slots(rpc):
    return [Slot(rpc, fields) for fields in _paths(rpc.input_type, ())]


def _paths(kind, above):
    for field in kind.fields:
        if _is_name(field):
            yield (*above, field)
        # The server refuses a pipeline as a step.
        elif field.message_type and not _is_nested(field, above):
            yield from _paths(field.message_type, (*above, field))


def _is_nested(field, above):
    return field in above or (field.name == "pipeline" and bool(above))


def _is_name(field):
    labels = {field.name, f"{field.containing_type.name}.{field.name}"}
    return field.type == FieldDescriptor.TYPE_STRING and labels.isdisjoint(NO_NAMES)


def _fill(message, name):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if _is_name(field):
            setattr(message, field.name, name)
        elif hasattr(value, "stored"):
            value.stored = name
