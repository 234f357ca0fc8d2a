"""The files that commands write."""

import os
from collections.abc import Collection
from pathlib import Path

from pmpp import files
from pmpp.cli.errors import CommandError, CommandFailed


def check_suffix(path: Path, known: Collection[str]) -> None:
    if path.suffix.lower() not in known:
        raise CommandError(f"cannot write {path}: its name must end in one of {', '.join(known)}")


def check_writable(path: Path) -> None:
    """Call it before the work, so that none is wasted."""
    if reason := _why_unwritable(Path(os.path.realpath(path))):
        raise CommandError(f"cannot write {path}: {reason}")


def write(path: Path, content: bytes) -> None:
    try:
        files.write_whole(path, content)
    except OSError as error:
        raise CommandFailed(f"cannot write {path}: {error.strerror}") from error


def _why_unwritable(path: Path) -> str | None:
    try:
        path.stat()
    except FileNotFoundError:
        if not path.parent.is_dir():
            return "its folder does not exist"
    except OSError as error:
        return error.strerror
    else:
        if not path.is_file():
            return "it is not a regular file"
        if not os.access(path, os.W_OK):
            return "it is read-only"
    return files.why_unwritable(path.parent)
