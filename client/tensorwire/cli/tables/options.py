"""What the user says about the text tables of one command."""

from dataclasses import dataclass

# By their names in ``--delimiter``, and in the order in which they are looked for. A comma may
# be a decimal mark, and a space may pad any other delimiter, so those come last.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class TableOptions:
    """None leaves the matter to the file."""

    columns: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str = "utf-8-sig"
