"""Reads times as people and programs write them. One with no offset is in UTC."""

import re
from datetime import UTC, datetime

# Python would take any character for the T, as in the code 2024-03-01-0001, and drop nanoseconds.
ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d([.,]\d{1,6}0*)?)?( ?(Z|[-+][\d:]+))?)?"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = "((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|(\d\d?\.?[- /]{_MONTH}|{_MONTH}\.? \d\d?)[.,]?[- /]\d\d(\d\d)?"
)
_CLOCK = r"\d\d?:\d\d(?P<seconds>:\d\d)?(?P<fraction>\.\d{1,6})?(?P<half> ?[ap]m)?"
# What a reader would take for a time, whether or not it can be read in only one way.
ANY = rf"{ISO}|{_WEEKDAY}(?P<day>{_DAY})(,? (?P<clock>{_CLOCK})(?P<zone> [a-z]+| ?[-+].{{4,5}})?)?"
# A year of two digits is in none of them, since it leaves the century open.
DAY_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")


def formatted(text: str, form: str | None = None) -> datetime:
    """ISO 8601, or else as ``form`` has it for `strptime`. A form may contradict ISO."""
    is_iso = re.fullmatch(ISO, text) and not (form or "").startswith("%Y-%d")
    time = datetime.fromisoformat(text) if is_iso else datetime.strptime(text, form or "%Y-%m-%d")
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def spelled(text: str, order: str) -> datetime:
    """A day with its parts in ``order`` and any marks between them, and perhaps a clock time."""
    parts = re.fullmatch(ANY, text, re.IGNORECASE)
    if not parts or not parts["day"] or parts["zone"] not in (None, " UTC", " GMT"):
        return formatted(text)
    text = re.sub(r"\W+", " ", parts["day"])
    if parts["clock"]:
        text += " " + parts["clock"].replace(" ", "")
        rest = ":%S" * bool(parts["seconds"]) + ".%f" * bool(parts["fraction"])
        order += f" %I:%M{rest}%p" if parts["half"] else f" %H:%M{rest}"
    return datetime.strptime(text, order)
