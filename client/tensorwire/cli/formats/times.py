"""Reads times as people and programs write them. One with no offset is in UTC."""

import re
from datetime import UTC, datetime

# Python would take any character for the T, as in the code 2024-03-01-0001, and drop nanoseconds.
ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d([.,]\d{1,6}0*)?)?( ?(Z|[-+][\d:]+))?)?"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NTH = r"(\.|st|nd|rd|th)?"
_WEEKDAY = "((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = (
    r"\d{4}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|(\d\d?{_NTH}[- /]?{_MONTH}|{_MONTH}\.? \d\d?{_NTH}[, ]|\d{{4}}-{_MONTH})[-., /]*\d\d(\d\d)?"
)
_CLOCK = r"\d\d?:\d\d(?P<seconds>:\d\d)?(?P<fraction>[.,]\d+)?(?P<half> ?[ap]m)?"
_SPELLED = rf"{_WEEKDAY}(?P<day>{_DAY})([, T:]+(?P<clock>{_CLOCK}) ?(?P<zone>([-+a-z][\w:/]*)?))?"
# What a reader would take for a time, whether or not it can be read without a format.
ANY = rf"{ISO}|{_SPELLED}|({_DAY}),? \d\d? ?[ap]m|{_WEEKDAY}{_MONTH} +\d\d? \d\d:.*\d|\d{{8}}T\d+Z?"
# A year of two digits is in none of them, since it leaves the century open.
DAY_ORDERS = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%Y %b %d"]
DAY_ORDERS += ["%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y"]


def formatted(text: str, form: str | None = None) -> datetime:
    """ISO 8601, or else as ``form`` has it for `strptime`. A form may contradict ISO."""
    is_iso = re.fullmatch(ISO, text) and not (form or "").startswith("%Y-%d")
    time = datetime.fromisoformat(text) if is_iso else datetime.strptime(text, form or "%Y-%m-%d")
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def spelled(text: str, order: str) -> datetime:
    """A day with its parts in ``order`` and any marks between them, and perhaps a clock time."""
    if re.fullmatch(ISO, text) or not (parts := re.fullmatch(_SPELLED, text, re.IGNORECASE)):
        return formatted(text)
    text = " ".join(re.findall(r"\d+|[A-Za-z]{3,}", parts["day"]))
    if parts["clock"]:
        zone = re.sub("^(UTC|GMT|)$", "Z", parts["zone"])
        text += f" {parts['clock'].replace(' ', '').replace(',', '.')} {zone}"
        rest = ":%S" * bool(parts["seconds"]) + ".%f" * bool(parts["fraction"])
        order += f" %I:%M{rest}%p %z" if parts["half"] else f" %H:%M{rest} %z"
    return formatted(text, order)
