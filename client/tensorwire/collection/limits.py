"""The limits on vectors, ids, fields, filters and rankings."""

from tensorwire.errors import InvalidArgumentError

MAX_DIM = 1 << 20
MAX_ID_BYTES = 512
MAX_FIELDS = 256
MAX_FIELD_NAME_BYTES = 128
MAX_VALUE_BYTES = 1 << 20
MAX_JSON_DEPTH = 64
# The ids and fields of one request or one reply. Protobuf and Arrow both end at twice this.
MAX_ROWS_BYTES = 1 << 30

MAX_FILTER_DEPTH = 32
MAX_FILTERS = 1024
MAX_FILTER_VALUES = 1 << 16
# A filter shares a message of 4 MiB with up to 1 MiB of ids, and with the names of fields.
MAX_FILTER_BYTES = 3_000_000

MAX_BOOSTS = 32
# The filters and texts of one call's boosts.
MAX_BOOST_BYTES = 3_000_000
# The distinct words of one text that is searched for.
MAX_WORDS = 1024
MAX_OFFSET = 1_000_000


def check_field_count(count: int, prefix: str = "") -> None:
    if count > MAX_FIELDS:
        raise InvalidArgumentError(
            f"{prefix}a collection may have {MAX_FIELDS} fields, got {count:,}"
        )
