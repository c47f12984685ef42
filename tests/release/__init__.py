"""What release 0.2.0 promised, as `record` wrote it down from that release's own code.

Of 0.1.0 only a data folder remains, since what users stored opens in every later release.
"""

from pathlib import Path

RECORDED = Path(__file__).with_name("0.2.0")
ROOT = Path(__file__).parents[2]
