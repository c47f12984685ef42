"""The rule for the names of tensors and collections, and so for a token's prefix."""

import re

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
NAME_RULE = "must be 1 to 128 of A-Z a-z 0-9 . _ - and start with a letter or digit"


def is_unicode(text: str) -> bool:
    """False if it has a lone surrogate, which UTF-8 cannot encode."""
    return text.isascii() or re.search("[\ud800-\udfff]", text) is None
