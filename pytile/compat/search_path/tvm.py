"""Found by the processes that a script under `pytile run` starts. It puts pytile's module in its own place."""

import importlib
import sys

del sys.modules[__name__]
importlib.import_module("pytile.compat")
importlib.import_module(__name__)
