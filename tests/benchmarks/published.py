"""Reads docs/performance.md back, so that a run of some rows can leave the others as they are."""

import re
from collections import defaultdict

from tests.benchmarks.floors import Rates

_RATES = re.compile(r"(.*): reads (.*) GB/s, copies (.*) GB/s, .* products (.*) GFLOP/s\.")


class Published:
    def __init__(self, text=""):
        # For each workload's name, its cells in each table, by the table's heading.
        self.lines = defaultdict(dict)
        # The paragraphs about the machine, and the rates in the first of them.
        self.machine, self.rates = [], None
        title = None
        for paragraph in text.strip().split("\n\n"):
            if paragraph.startswith("## "):
                title = paragraph.removeprefix("## ")
            elif paragraph.startswith("| workload |"):
                headings, _, *lines = map(_cells, paragraph.splitlines())
                for name, *line in lines:
                    self.lines[name][title] = dict(zip(headings[1:], line, strict=True))
            elif title == "Machine":
                self.machine.append(paragraph)
        if self.machine:
            device, *rates = _RATES.fullmatch(self.machine[0]).groups()
            self.rates = Rates(device, *(1e9 * float(rate.replace(",", "")) for rate in rates))

    @classmethod
    def load(cls, path):
        return cls(path.read_text(encoding="utf-8")) if path.exists() else cls()


def _cells(line):
    return [cell.replace(r"\|", "|") for cell in line[2:-2].split(" | ")]
