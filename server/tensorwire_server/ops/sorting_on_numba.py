"""A radix sort, which is several times as fast as a comparison sort if the keys are short."""

import math

import numpy as np

from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops import sorting

# A pass writes to two streams for each value of its digit, and those should stay in the cache.
DIGIT_BITS = 10
MAX_PASSES = 3


@overrides(sorting.sort_row)
def sort_row(ctx: Context, keys: Array, bits: int | None) -> tuple[Array, Array]:
    if keys.dtype != np.int64 or not keys.size:
        return sorting.sort_row.default(ctx, keys, bits)
    least = int(keys.min())
    span = max(int(keys.max()) - least, 1).bit_length()
    if (passes := math.ceil(span / DIGIT_BITS)) > MAX_PASSES:
        return sorting.sort_row.default(ctx, keys, bits)
    digit_bits = math.ceil(span / passes)
    pairs = keys.copy(), np.arange(len(keys))
    spare = np.empty_like(pairs[0]), np.empty_like(pairs[1])
    for shift in range(0, span, digit_bits):
        _sort_by_digit(*pairs, least, shift, digit_bits, *spare)
        pairs, spare = spare, pairs
    return pairs


@jit
def _sort_by_digit(
    keys: Array,
    places: Array,
    least: int,
    shift: int,
    bits: int,
    new_keys: Array,
    new_places: Array,
) -> None:
    mask = (1 << bits) - 1
    # First the count of the digit before, and then where the next key with this digit goes.
    slots = np.zeros(mask + 2, np.int64)
    for key in keys:
        slots[((key - least) >> shift & mask) + 1] += 1
    for digit in range(mask):
        slots[digit + 1] += slots[digit]
    for i in range(len(keys)):
        digit = (keys[i] - least) >> shift & mask
        slot = slots[digit]
        new_keys[slot], new_places[slot], slots[digit] = keys[i], places[i], slot + 1
