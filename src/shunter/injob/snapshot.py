"""Imports the user's own modules as they were at submit, while they keep their real `__file__`."""

from __future__ import annotations

import os
import pickle
import sys
from importlib.machinery import ModuleSpec

from shunter.injob.rebuild import remember_source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    # The file (none for a namespace package), its text, and a package's folders.
    Source = tuple[str | None, str, list[str] | None]


def install(modules: dict[str, Source], data: dict[str, bytes]) -> None:
    if modules:
        sys.meta_path.insert(0, _Snapshot(modules, data))


def _restore(module: ModuleType, data: bytes) -> None:
    """Settings as they were at submit. Containers change in place, since the module may hold them elsewhere."""
    for name, (kind, value) in pickle.loads(data).items():
        present: Any = getattr(module, name, None)
        if kind == "fields":
            getattr(present, "__dict__", {}).update(value)
        elif isinstance(value, (dict, set)) and isinstance(present, type(value)):
            present.clear()
            present.update(value)
        elif isinstance(value, list) and isinstance(present, list):
            present[:] = value
        else:
            setattr(module, name, value)


class _Snapshot:
    def __init__(self, modules: dict[str, Source], data: dict[str, bytes]) -> None:
        self._modules = modules
        self._data = data

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        filename, _, folders = self._modules[name]
        spec = ModuleSpec(name, self, origin=filename)  # type: ignore[arg-type]
        spec.submodule_search_locations = folders
        spec.has_location = filename is not None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        filename, text, _ = self._modules[module.__name__]
        if filename is not None:
            remember_source(filename, [line + "\n" for line in text.split("\n")])
            exec(compile(text, filename, "exec", dont_inherit=True), vars(module))
        if module.__name__ in self._data:
            _restore(module, self._data[module.__name__])

    def get_source(self, name: str) -> str:
        return self._modules[name][1]

    def get_data(self, path: str) -> bytes:
        """For `pkgutil.get_data`."""
        with open(path, "rb") as file:
            return file.read()

    def get_resource_reader(self, name: str) -> object:
        """For `importlib.resources`: data files are read where they are."""
        from importlib.machinery import SourceFileLoader

        filename, _, folders = self._modules[name]
        location = filename or os.path.join((folders or [""])[0], "__init__.py")
        return SourceFileLoader(name, location).get_resource_reader(name)
