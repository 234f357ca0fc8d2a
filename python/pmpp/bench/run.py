"""Measures groups case by case, reporting as it goes."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence

from pmpp.bench.case import Case, Measurement
from pmpp.bench.machine import Machine, versions
from pmpp.bench.report import Report, Section
from pmpp.bench.targets import Group

#: Results are saved this often, and after each group, so that a killed run loses little.
_SAVE_SECONDS = 5


def run(groups: Sequence[Group], machine: Machine, save: Callable[[Report], None]) -> Report:
    """Tables go to standard output; progress and failures to standard error."""
    report = Report(machine.card(), versions(), [], {})
    total = len({case.name for group in groups for case in group.cases})
    start = saved = noted = time.monotonic()

    def checkpoint() -> float:
        report.groups = judge(groups, report.cases)
        save(report)
        return time.monotonic()

    print(report.heading(), flush=True)
    for index, group in enumerate(groups):
        try:
            for place, case in enumerate(group.cases):
                if case.name in report.cases:
                    continue
                now = time.monotonic()
                if place == 0 or now > noted + 1:
                    note(f"[{len(report.cases) + 1}/{total} {now - start:.0f}s] {case.name}")
                    noted = now
                report.cases[case.name] = _measure(case, machine)
                if now > saved + _SAVE_SECONDS:
                    saved = checkpoint()
        finally:
            saved = checkpoint()
        for reason in {report.cases[case.name].skipped for case in group.cases} - {None}:
            note(f"  skipped in {group.name}: {reason}")
        print(report.section(report.groups[index]), flush=True)
    print(report.summary(), flush=True)
    return report


def judge(groups: Sequence[Group], cases: Mapping[str, Measurement]) -> list[Section]:
    sections, missing = [], Measurement()
    for group in groups:
        names = [case.name for case in group.cases]
        results = [cases.get(name, missing) for name in names]
        verdicts = [target.judge(results) for target in group.targets]
        sections.append(Section(group.name, group.title, names, verdicts))
    return sections


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _measure(case: Case, machine: Machine) -> Measurement:
    result = Measurement(skipped=case.why_skipped(machine))
    if result.skipped:
        return result
    with result.attempt("case"), machine.fresh(case.compiled):
        case.measure(machine, result)
    for name, error in result.errors.items():
        note(f"  FAILED {case.name} ({name}): {error}")
    return result
