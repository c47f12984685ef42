"""Writes what each RPC takes and gives as JSON, which the client reads without protobuf."""

import json
import sys
from pathlib import Path

CLIENT = Path(__file__).parents[1] / "client"
PATH = CLIENT / "tensorwire/v1/signatures.json"
# A tensor, and the parts of a collection's request that go into a call as data.
INPUTS = {"Operand": "tensor"} | dict.fromkeys(("Rows", "Filter", "Column", "Boost"), "data")
# Declared fields go into a call as pairs of a name and a type's word.
KINDS = INPUTS | {"Field": "pair list"}


def message(descriptor):
    fields = [field for field in descriptor.fields if field.name != "reply_as_values"]
    plain = [field for field in fields if not (field.has_presence or field.enum_type)]
    return {
        "takes": {field.name: kind(field) for field in fields},
        "zeros": {
            f.name: f.default_value for f in plain if isinstance(f.default_value, int | float)
        },
    }


def kind(field):
    from tensorwire.wire.schema import enum_numbers

    if field.message_type:
        return KINDS.get(field.message_type.name) or message(field.message_type)
    if field.enum_type:
        return list(enum_numbers(field.enum_type))
    words = ("int64", "double", "bool", "string")
    (word,) = [each for each in words if getattr(field, f"TYPE_{each.upper()}") == field.type]
    return f"{word} list" if field.default_value == [] else word


def text():
    from tensorwire.wire.schema import METHODS

    lines = []
    for name, method in METHODS.items():
        if name != "pipeline" and not method.carries_others:
            gives = [each for each in method.response.DESCRIPTOR.fields_by_name if each != "chunk"]
            signature = message(method.arguments) | {"gives": gives}
            lines.append(f'"{name}": {json.dumps(signature)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    sys.path.insert(0, str(CLIENT))
    PATH.write_text(text())
