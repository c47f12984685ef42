"""The table of element types."""

from tensorwire.wire.tensors import DTYPES
from tensorwire_server.core.dtypes import TYPES


def test_the_table_has_every_wire_type_under_its_number():
    assert {element.code: dtype for dtype, element in TYPES.items()} == DTYPES
