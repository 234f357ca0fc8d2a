"""Imports embedded modules as a private package, so that an installed pmpp is left alone."""

import re
import sys
from collections.abc import Mapping
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec


class Importer(SourceLoader):
    """Serves `files`, which are keyed by their paths inside pmpp, as the package `package`.

    As a source loader it also serves `inspect.getsource`, through which Triton reads a kernel.
    """

    def __init__(self, package: str, files: Mapping[str, str]) -> None:
        self._package = package
        self._files = {f"{package}/{path}": text for path, text in files.items()}
        self._files[f"{package}/__init__.py"] = ""

    def install(self) -> None:
        if self._package not in sys.modules:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.get_filename(name) not in self._files:
            return None
        return ModuleSpec(name, self, is_package=self.is_package(name))

    def get_filename(self, name: str) -> str:
        path = name.replace(".", "/")
        return f"{path}.py" if f"{path}.py" in self._files else f"{path}/__init__.py"

    def get_data(self, path: str) -> bytes:
        return re.sub(r"(?m)^( *from) pmpp\b", rf"\1 {self._package}", self._files[path]).encode()
