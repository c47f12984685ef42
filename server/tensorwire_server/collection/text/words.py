"""What a word is, in stored texts and in queries alike."""

import functools
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.limits import MAX_VALUE_BYTES, MAX_WORDS
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.spec import Array

# Turns ASCII into lower case or into a space, and leaves the other bytes of UTF-8 alone.
_FOLDED = bytes(b if b > 127 or chr(b).isalnum() else 32 for b in bytes(range(256)).lower())
# With variation selectors, and the marks of a symbol or a space. They would join the next word.
_SEPARATOR = r"(?:[^\pL\pM\pN\x00-\x7f]|[\x{fe00}-\x{fe0f}\x{e0100}-\x{e01ef}]| \pM)+\pM*"
# With the long-vowel mark, which Unicode gives to neither kind of kana.
_WORD_BY_ITSELF = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\x{30fc}]\pM*"
# Python normalizes a run of marks in quadratic time, and holds the GIL. `re` has no class for
# marks, but they are among these. The two letters turn into marks.
_LONG_RUN = re.compile(r"[\W\uff9e\uff9f]{64}")
_PAST_TABLE, _SURROGATES = "\U00010000", range(0xD800, 0xE000)


def split(texts: pa.Array) -> tuple[pa.Array, Array]:
    """The words of all ``texts``, which have no nulls, and for each the number of its text."""
    lists = pc.ascii_split_whitespace(_spaced(texts))
    words = lists.flatten()
    real = pc.not_equal(words, "")  # A space at either end gives an empty one.
    return words.filter(real), pc.list_parent_indices(lists).filter(real).to_numpy()


def query_words(label: str, text: str) -> list[bytes]:
    """The distinct words as UTF-8. They are sorted, so that their order changes no sum."""
    if len(data := text.encode()) > MAX_VALUE_BYTES:
        raise InvalidArgumentError(
            f"{label} may take at most {MAX_VALUE_BYTES:,} bytes, got {len(data):,}"
        )
    if not text.isascii():
        spaced = (folded := _folded(text)).translate(_separated_alone())
        if max(spaced) >= _PAST_TABLE:
            spaced = _separated(pa.array([folded]))[0].as_py()
        data = spaced.encode()
    if len(words := set(data.translate(_FOLDED).split())) > MAX_WORDS:
        raise InvalidArgumentError(
            f"{label} may have at most {MAX_WORDS:,} distinct words, got {len(words):,}"
        )
    return sorted(words)


def _spaced(texts: pa.Array) -> pa.Array:
    """The same texts, as folded words with spaces between them."""
    if (beyond_ascii := pc.invert(pc.string_is_ascii(texts))).true_count:
        some = pa.array(map(_folded, texts.filter(beyond_ascii).to_pylist()), pa.string())
        texts = pc.replace_with_mask(texts, beyond_ascii, _separated(some))
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    folded = bytes(memoryview(data or b"")[ends[0] : ends[-1]]).translate(_FOLDED)
    return pa.StringArray.from_buffers(len(texts), *map(pa.py_buffer, (ends - ends[0], folded)))


def _separated(texts: pa.Array) -> pa.Array:
    """With spaces where characters beyond ASCII end a word."""
    texts = pc.replace_substring_regex(texts, _SEPARATOR, " ")
    return pc.replace_substring_regex(texts, _WORD_BY_ITSELF, r" \0 ")


@functools.cache
def _separated_alone() -> list[str]:
    """`_separated` as a table, since Arrow takes milliseconds to compile its patterns each time.

    A mark depends on what comes before it, and so becomes a character that is past the table.
    """
    codes = range(ord(_PAST_TABLE))
    each = pa.array([" " if code in _SURROGATES else chr(code) for code in codes])
    is_mark = pc.match_substring_regex(each, r"\pM")
    table: list[str] = pc.if_else(is_mark, _PAST_TABLE, _separated(each)).to_pylist()
    return table


def _folded(text: str) -> str:
    """Arrow has no case folding. Folding can take a letter apart, so it is composed again."""
    text = _LONG_RUN.sub(r"\g<0> ", text)
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
