"""Measures groups case by case, reporting as it goes."""

import sys
import time
from collections.abc import Callable, Sequence

from pmpp.bench.case import Case, Measurement
from pmpp.bench.machine import Machine, versions
from pmpp.bench.report import Report, Section
from pmpp.bench.targets import Group


def run(groups: Sequence[Group], machine: Machine, after_case: Callable[[Report], None]) -> Report:
    """Tables go to standard output; progress and failures to standard error."""
    report = Report(machine.card(), versions(), [], {})
    total = len({case.name for group in groups for case in group.cases})
    start = time.monotonic()
    print(report.heading(), flush=True)
    for index, group in enumerate(groups):
        for case in group.cases:
            if case.name in report.cases:
                continue
            note(f"[{len(report.cases) + 1}/{total} {time.monotonic() - start:.0f}s] {case.name}")
            report.cases[case.name] = _measure(case, machine)
            report.groups = [_judge(each, report) for each in groups]
            after_case(report)
        print(report.section(report.groups[index]), flush=True)
    print(report.summary(), flush=True)
    return report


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


def _judge(group: Group, report: Report) -> Section:
    names = [case.name for case in group.cases]
    results = [report.cases.get(name, Measurement()) for name in names]
    return Section(group.name, group.title, names, [each.judge(results) for each in group.targets])
