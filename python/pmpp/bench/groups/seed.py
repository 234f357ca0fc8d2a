"""The seed of every group whose cases are drawn at random."""

#: Change it after tuning, so that the published figures are from cases that nothing was tuned on.
SEED = 20270114
