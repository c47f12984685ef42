import pytest

from tensorwire_server.core.indices import stable_order


@pytest.mark.parametrize("bits", [0, 1, 16, 17, 32, 33, 63])
@pytest.mark.parametrize("count", [0, 1, 1000])
def test_stable_order_is_that_of_a_merge_sort(rng, bits, count):
    indices = rng.choice([*rng.integers(2**bits, size=50), 0, 2**bits - 1], count)
    assert stable_order(indices).tolist() == sorted(range(count), key=indices.__getitem__)
