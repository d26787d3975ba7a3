"""Pyright, with the settings that the manual gives, on the manual's samples and on right and wrong uses."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytile.language as T
from pytile.language.core.dtypes import VECTOR_NAMES
from tests.frontend.snippets import manual_samples
from tests.host.programs import typed

ROOT = Path(__file__).parents[2]
IMPORTS = "import torch\nimport pytile\nimport pytile.language as T\n"
EXCERPTS = "# pyright: reportUndefinedVariable=false\n"


def test_it_reports_the_mistakes_and_nothing_else(tmp_path):
    typed.factory.get_tir(32), typed.eager.get_tir(N=8), typed.two_outputs.get_tir(8)  # the right uses do trace
    files = {"typed": Path(typed.__file__).read_text(), "names": IMPORTS + "".join(f"_ = T.{it}\n" for it in T.__all__)}
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        files[f"{page.stem}_md"] = EXCERPTS + IMPORTS + "\n".join(manual_samples(page))
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text, encoding="utf-8")
    (table,) = re.findall(r"(?s)```toml\n(\[tool.pyright\].*?)```", (ROOT / "docs/running.md").read_text("utf-8"))
    settings = tomllib.loads(table)["tool"]["pyright"] | {"reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))

    # Without --outputjson, the package would ask PyPI for a newer release.
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    report = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE).stdout)
    assert report["summary"]["filesAnalyzed"] == len(files)
    found = [(Path(it["file"]), it["range"]["start"]["line"], it["message"]) for it in report["generalDiagnostics"]]
    assert not [f"{file.stem}: {files[file.stem].splitlines()[line]}: {message}" for file, line, message in found]


def test_the_vector_dtypes_are_listed_in_order():
    """Their names are written out for Pyright's sake."""
    assert [getattr(T, name) for name in VECTOR_NAMES] == [T.dtype(name) for name in VECTOR_NAMES]
