"""What a back end raises for a problem that it cannot serve."""


class Unsupported(Exception):
    """Raised by a CUDA planner or a Triton `prepare`, with the reason as a clause.

    `backend="auto"` then tries the op's other GPU back end. Unless the two give the same bits,
    whether it is raised must not depend on the number of rows.
    """
