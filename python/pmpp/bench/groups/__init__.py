"""The benchmark's cases and targets, one file per op."""

from pmpp.bench.groups import grayscale, matmul, models, submissions, vadd

GROUPS = (*vadd.GROUPS, *grayscale.GROUPS, *matmul.GROUPS, *models.GROUPS, *submissions.GROUPS)
CASES = {case.name: case for group in GROUPS for case in group.cases}
