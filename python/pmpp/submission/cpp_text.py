"""Reads and joins the text of C++ sources, which are named by their paths inside pmpp."""

import posixpath
import re
from collections.abc import Iterable, Mapping

_INCLUDE = re.compile(r'^#include "([^"]+)".*$', re.MULTILINE)
#: A line that registers one kernel, in a list or alone.
_REGISTRATION = re.compile(
    r'^ *(?:\{|const Registration \w+\()"(\w+)", .*(?:\},|\);)$', re.MULTILINE
)


def includes(path: str, text: str) -> list[str]:
    return [_beside(path, name) for name in _INCLUDE.findall(text)]


def registered(text: str) -> list[str]:
    """The names of the kernels that `text` makes available to plans."""
    return _REGISTRATION.findall(text)


def only(kernel: str, text: str) -> str:
    """Drops the other registrations, so that their templates are never compiled."""
    return _REGISTRATION.sub(lambda line: line[0] if line[1] == kernel else "", text)


def joined(paths: Iterable[str], files: Mapping[str, str]) -> str:
    """The files as one source, with each header in the place of its first include."""
    seen = set()

    def expand(path: str) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = files[path].replace("#pragma once\n", "")
        return _INCLUDE.sub(lambda line: expand(_beside(path, line[1])), text)

    return "\n".join(map(expand, paths))


def _beside(path: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
