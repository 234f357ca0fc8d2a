class CommandError(Exception):
    """Something the user can put right. It is shown as one message, with no traceback."""

    exit_code = 2


class CommandFailed(CommandError):
    """Like `CommandError`, for a failure after the work has started."""

    exit_code = 1
