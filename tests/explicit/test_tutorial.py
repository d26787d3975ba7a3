import re
from pathlib import Path

from tests.frontend.snippets import execute


def test_the_tutorial_runs_and_its_mistake_is_reported(capsys):
    text = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
    execute("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    report = capsys.readouterr().out
    assert "missing wait" in report and "T.tma_copy(" in report and "T.wgmma_gemm(" in report
