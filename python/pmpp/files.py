"""Writing files so that a failure leaves the old one, and knowing beforehand if that can work."""

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """Replaces `path` in one step. As after a plain write, a link stays and so do permissions."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".pmpp-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def why_unwritable(folder: Path) -> str | None:
    """What stops a file being made in `folder`, or the folder itself. Leaves nothing behind."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return error.strerror
    return None
