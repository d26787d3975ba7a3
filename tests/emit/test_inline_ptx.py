"""When nvcc 13.0 copies an `asm` statement into two branches, it drops the value that a "+" operand brings in.

It never copies a volatile one. The simulator runs no PTX, so it cannot see such a fault.
"""

import operator
import re

import pytest

import pytile
import pytile.language as T
from pytile.resources import HEADERS


def test_only_volatile_statements_update_an_operand_in_place():
    statements = [it for path in HEADERS.rglob("*.h") for it in re.findall(r"\basm\(.*?\);", path.read_text(), re.S)]
    assert statements and not [it for it in statements if re.search(r'"\+\w"', it)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("combine", [operator.add, T.max], ids=["add", "max"])
def test_an_operand_beside_a_guarded_load_reaches_the_instruction(dtype, combine):
    row = T.Tensor((256,), dtype)

    @T.prim_func
    def main(A: row, B: T.Tensor((255,), dtype), M: row, C: row):
        with T.Kernel(1, threads=256):
            for i in T.Parallel(256):
                C[i] = combine(A[i], B[i]) if M[i] > 0 else 1

    ptx = pytile.compile(main, target="sm_90a").get_ptx()
    loaded = re.findall(r"ld\.global\S*16\s+(%\w+)", ptx)
    assert len(loaded) == 3 and all(len(re.findall(rf"{it}\b", ptx)) > 1 for it in loaded)
