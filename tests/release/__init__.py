"""What release 0.1.0 promised, as `record` wrote it down from that release's own code."""

from pathlib import Path

RECORDED = Path(__file__).with_name("0.1.0")
