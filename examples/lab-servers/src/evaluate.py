"""Stands in for your evaluation: CHECKPOINT."""

import sys
from pathlib import Path

print("evaluating", Path(sys.argv[1]).read_text())
