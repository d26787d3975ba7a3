"""`pytile run`."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

_SEARCH_PATH = str(Path(__file__).with_name("search_path"))


def run(script: Path, arguments: Sequence[str]) -> None:
    """Runs it as `python script arguments` would."""
    sys.argv = [str(script), *arguments]
    sys.path[:1] = [_SEARCH_PATH, str(script.resolve().parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SEARCH_PATH, os.environ.get("PYTHONPATH")]))
    runpy.run_path(str(script.absolute()), run_name="__main__")
