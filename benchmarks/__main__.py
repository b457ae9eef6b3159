"""`python -m benchmarks [suite[:case] ...]`. A suite is a package here whose `suite.CASES` maps names to functions."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

SUITES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/suite.py"))

for argument in sys.argv[1:] or SUITES:
    suite, _, chosen = argument.partition(":")
    if suite not in SUITES:
        sys.exit(f"no suite {suite!r}; there are {SUITES}")
    cases = importlib.import_module(f"benchmarks.{suite}.suite").CASES
    if chosen and not set(chosen.split(",")) <= set(cases):
        sys.exit(f"no case {chosen!r}; there are {list(cases)}")
    for name in chosen.split(",") if chosen else cases:
        cases[name]()
