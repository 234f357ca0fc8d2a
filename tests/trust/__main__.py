"""Runs one of the long checks: `python tests/trust {sanitize,fuzz,stress,models} [--help]`."""

import importlib
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)  # Where the tests' helpers are.

if sys.argv[1:2] not in (["sanitize"], ["fuzz"], ["stress"], ["models"], ["workers"]):
    sys.exit(__doc__)
sys.exit(importlib.import_module(f"trust.{sys.argv[1]}").main(sys.argv[2:]))
