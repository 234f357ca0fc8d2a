"""Measures groups case by case, reporting as it goes."""

import sys
import time
from pathlib import Path

from pmpp.bench.case import Case, Measurement
from pmpp.bench.machine import Machine
from pmpp.bench.report import Report


def run(report: Report, machine: Machine, json_path: Path | None = None) -> None:
    """Fills `report`. Tables go to standard output; progress and failures to standard error."""
    total = len({case.name for group in report.groups for case in group.cases})
    start = time.monotonic()
    print(report.heading(), flush=True)
    for group in report.groups:
        for case in group.cases:
            if case.name in report.results:
                continue
            note(f"[{len(report.results) + 1}/{total} {time.monotonic() - start:.0f}s] {case.name}")
            report.results[case.name] = _measure(case, machine)
            if json_path:
                report.save(json_path)
        print(report.section(group), flush=True)
    print(report.summary(), flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _measure(case: Case, machine: Machine) -> Measurement:
    result = Measurement()
    with result.attempt("case"), machine.fresh():
        case.measure(machine, result)
    for name, error in result.errors.items():
        note(f"  FAILED ({name}): {error}")
    if result.skipped:
        note(f"  skipped: {result.skipped}")
    return result
