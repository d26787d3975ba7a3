import re
import runpy
from pathlib import Path

from typer.testing import CliRunner

from pytile.cli import app

MANUAL = Path(__file__).parents[2] / "docs" / "tuning.md"

EAGER = """
import pytile
import pytile.language as T

@pytile.autotune(configs=[{"threads": 32}])
@pytile.jit
def ones(threads):
    n = T.const("n")
    Y = T.empty((n,), "float32")
    with T.Kernel(1, threads=threads):
        T.fill(Y, 1)
    return Y
"""


def test_the_manuals_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(re.search(r"(?s)```python\n(.*?)```", MANUAL.read_text())[1])
    assert runpy.run_path(str(tmp_path / "example.py"))["kernel"].config["block"] in (256, 1024)


def test_emit_takes_a_tuned_eager_function(tmp_path):
    (tmp_path / "ones.py").write_text(EAGER)
    emit = ["emit", str(tmp_path / "ones.py"), "--set", "threads=96"]
    assert "ones needs n" in CliRunner().invoke(app, emit).stderr
    assert "TL_KERNEL(96" in CliRunner().invoke(app, [*emit, "--set", "n=8"]).stdout
