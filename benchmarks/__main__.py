"""`python -m benchmarks [suite[:case] ...]`. A suite is a package here whose `suite.CASES` maps names to functions."""

from __future__ import annotations

import importlib
import sys
import time
import traceback
from pathlib import Path

SUITES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/suite.py"))

failed = []
for argument in sys.argv[1:] or SUITES:
    suite, _, chosen = argument.partition(":")
    if suite not in SUITES:
        sys.exit(f"no suite {suite!r}; there are {SUITES}")
    cases = importlib.import_module(f"benchmarks.{suite}.suite").CASES
    if chosen and not set(chosen.split(",")) <= set(cases):
        sys.exit(f"no case {chosen!r}; there are {list(cases)}")
    for name in chosen.split(",") if chosen else cases:
        began = time.monotonic()
        try:
            cases[name]()
        except Exception:  # An hour's run goes on to its other cases.
            traceback.print_exc()
            failed.append(f"{suite}:{name}")
        print(f"  ({suite}:{name} took {time.monotonic() - began:.0f} s)", flush=True)
if failed:
    sys.exit(f"failed: {' '.join(failed)}")
