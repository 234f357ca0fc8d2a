class CommandError(Exception):
    """Something the user can put right. It is shown as one message, with no traceback."""
