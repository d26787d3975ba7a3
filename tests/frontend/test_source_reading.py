"""Kernels are found, and errors are placed, however the source is stored."""

import runpy

import pytest
from sequential_ir import run
from snippets import execute

import pytile.language as T
from pytile.errors import CompileError

FAULTY = """\
# größe: 大小
import pytile.language as T
@T.prim_func
def main(Größe: T.Tensor((4,), "int32")):
    with T.Kernel(1):
        Größe[0] = len("大小") + Größe[1] / 2  # é
"""


@pytest.mark.parametrize(
    "stored",
    [
        FAULTY.encode(),
        FAULTY.encode("utf-8-sig"),
        FAULTY.replace("\n", "\r\n").encode("utf-8-sig"),
        FAULTY.replace("    ", "\t").encode(),
        FAULTY.replace("# größe: 大小", "# coding: latin-1").replace("大小", "üü").encode("latin-1"),
    ],
    ids=["plain", "bom", "crlf", "tabs", "latin-1"],
)
def test_the_caret_is_under_the_fault(tmp_path, stored):
    (path := tmp_path / "kernel.py").write_bytes(stored)
    with pytest.raises(CompileError) as caught:
        runpy.run_path(str(path))
    first, line, carets, *_ = str(caught.value).splitlines()
    assert first.startswith(f"{path}:6: ")
    assert line[carets.index("^") : len(carets)] == "Größe[1] / 2"


def test_a_file_is_read_again_after_it_changes(tmp_path):
    path = tmp_path / "kernel.py"
    for value in (1, 222):
        path.write_text(FAULTY.replace('len("大小") + Größe[1] / 2', str(value)), encoding="utf-8")
        assert run(runpy.run_path(str(path))["main"])[0] == value


def test_postponed_annotations_see_the_factorys_names_and_scalar_parameters():
    text = """\
from __future__ import annotations

@T.macro
def bump(x: T.Ref, unused: NeverDefined):
    x += 1

def outer(dtype):
    def factory(K):
        @T.prim_func
        def main(K: T.Tensor((K, n), dtype), n: T.int32, Y: T.Tensor(1, dtype)):
            '''A docstring,
and an unindented line.'''
            with T.Kernel(1, threads=1):
                bump(Y[0], None)
        return main
    return factory(5)
"""
    main = execute(text)["outer"]("int64")
    tensor, scalar, _ = main.params
    assert (tensor.shape[0].value, tensor.shape[1], tensor.dtype) == (5, scalar, "int64")
    assert run(main, 0, 2, n=2) == [1]


def test_a_function_with_no_source_is_refused():
    with pytest.raises(CompileError, match=r"(?s)source of `main` cannot be read.*notebook"):
        exec(compile(FAULTY, "<nowhere>", "exec"), {})


def test_a_lambda_is_refused():
    with pytest.raises(CompileError, match="`def`"):
        T.macro(lambda x: x)
