"""Loads one file of kernels under either compiler, so that both build the same source in one process."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

COMPILERS = ("pytile", "tilelang")
Kernel = Callable[..., Any]


@cache
def load(file: Path, compiler: str) -> ModuleType:
    """The file as a module, in which an import of either compiler gave this one."""
    parts = ("", ".language", ".autotuner") if "autotuner" in file.read_text() else ("", ".language")
    modules = {part: importlib.import_module(compiler + part) for part in parts}
    stand_ins = {name + part: modules[part] for name in COMPILERS if name != compiler for part in parts}
    hidden = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    spec = importlib.util.spec_from_file_location(f"{file.stem}_for_{compiler}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules.update(stand_ins)
    try:
        spec.loader.exec_module(module)
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(hidden)
    return module


def factory(file: str, name: str) -> Callable[..., Kernel]:
    """A jit function of a file under this folder, which takes the compiler before its own arguments.

    Given the compiler alone, it gives the function itself.
    """

    def build(compiler: str, *arguments: Any) -> Kernel:
        function: Callable[..., Kernel] = getattr(load(Path(__file__).parent / file, compiler), name)
        return function(*arguments) if arguments else function

    return build
