"""Each mistake is refused at its own line, which is marked `# here`, with the cause and a way out."""

import math

import pytest
from snippets import execute, kernel

import pytile.language as T
from pytile.errors import CompileError


def plain_branch(x):
    return 1 if x > 0 else 2  # here


@T.macro
def early_return(x):
    if x > 0:
        return 1  # here
    return 2


@T.macro
def bump(x: T.Ref):
    x += 1
    return x


def tile(*shape, dtype="float32", scope="shared"):
    return T.alloc_buffer(shape, dtype, scope)


def fragment(*shape, dtype="float32"):
    return T.alloc_fragment(shape, dtype)


NAMES = {f.__name__: f for f in (plain_branch, early_return, bump, tile, fragment, math)}

BODIES = [
    # Names
    ("n = 0\nif X[0] > 0:\n    n = 1\nY[0] = n  # here", "device block that has ended.*T.alloc_var"),
    ("if X[0] > 0:\n    n = 1\nelse:\n    n = 2\nY[0] = n  # here", "device block that has ended"),
    ("for i in range(4):\n    x = X[i]\nY[0] = x  # here", "device block that has ended"),
    ("n = 0\nfor i in range(8):\n    Y[i] = n\n    n += 1  # here", "next trip.*T.alloc_var"),
    ("s = X[0]\nfor i in range(8):\n    if i > 2:\n        s = s + X[i]  # here", "next trip"),
    ("a, b = tile(4), tile(4)\nfor i in range(8):\n    a, b = b, a  # here", "next trip"),
    ("n = 0\nwhile n < 4:\n    n += 1  # here", "T.alloc_var"),
    ("totals = [0]\nfor i in range(8):\n    totals[0] += X[i]  # here", "changes a Python object once"),
    ("kept = []\nfor i in range(8):\n    kept.append(i)\nY[0] = kept[0]  # here", "`i` has no value here"),
    ("Y[0] = T.dynamic('n')  # here", "`n` has no value here.*T.dynamic"),
    ("Y[0] = nowhere  # here", "`nowhere` is not defined"),
    ("Y[0] = later  # here\nlater = 1", "read before it is assigned"),
    ("T.reduce_summ(X, Y)  # here", "did you mean `reduce_sum`"),
    # Control flow
    ("if X[0] > 0:\n    return  # here", "`return` cannot be under"),
    ("Y[0] = early_return(X[0])", "`return` cannot be under.*called from"),
    ("Y[0] = plain_branch(X[0])", "cannot branch.*called from.*T.macro"),
    ("Y[0] = X[0] > 0 and bump(Y[1]) > 0  # here", "may skip"),
    ("Y[0] = T.if_then_else(X[0] > 0, T.atomic_add(Y[1], 1, return_prev=True), 0)  # here", "may be skipped"),
    ("def again():\n    again()  # here\nagain()", "RecursionError.*static condition"),
    ("bump(3)  # here", "T.Ref"),
    ("while True:  # here\n    Y[0] = 1", "never ends"),
    ("for i in range(4):  # here\n    pass\nelse:\n    pass", "loop's `else`"),
    ("for i in T.Parallel(4):\n    break  # here", "no `break`"),
    ("for i, j in T.grid(4, 4):\n    break  # here", "which loop"),
    ("for i in (1, 2):\n    if X[i] > 0:\n        break  # here", "expanded while compiling"),
    ("for i in T.unroll(4):\n    Y[i] = [1, 2, 3, 4][i]  # here", "known while compiling.*T.static_range"),
    ("for i in T.unroll(4, explicit=True, unroll_factor=2):  # here\n    pass", "exclude each other"),
    ("for i in T.serial(0, 4, 0):  # here\n    pass", "step cannot be zero"),
    ("for i, j in T.Parallel(4):  # here\n    pass", "1 values cannot be unpacked into 2"),
    ("for i in X[0]:  # here\n    pass", "T.serial"),
    ("Y[0] = sum(X[i] for i in T.serial(4))  # here", "use `range`"),
    ("T.Kernel(1)  # here", "does nothing"),
    ("with T.Kernel(1):  # here\n    pass", "inside another"),
    ("with T.If(X[0] > 0):  # here\n    Y[0] = 1", "T.Then"),
    ("for t in T.thread_binding(64, thread='threadIdx.x'):  # here\n    pass", "kernel has 1"),
    ("assert X[0] > 0  # here", "depends on what the device computes"),
    ("try:  # here\n    pass\nfinally:\n    pass", "`try` is not supported"),
    ("match 1:  # here\n    case _:\n        pass", "`match` is not supported"),
    ("Y[0] = {}['key']  # here", "KeyError"),
    ("raise ValueError('bad size')  # here", "ValueError: bad size"),
    # Parallel loops
    ("for i in T.Parallel(4):\n    T.copy(X, Y)  # here", "inside T.Parallel"),
    ("for i in T.Parallel(4):\n    T.sync_threads()  # here", "inside T.Parallel"),
    ("for i in T.Parallel(4):\n    for k in T.Pipelined(4):  # here\n        pass", "T.Pipelined cannot"),
    (
        "for i in T.Parallel(4):\n    Y[i] = 0\n    for j in T.Parallel(8):  # here\n        M[i, j] = 0",
        "whole of its body",
    ),
    ("for i in T.Parallel(4):\n    for j in T.Parallel(i):  # here\n        M[i, j] = 0", "cannot depend"),
    ("t = tile(4, scope='local')\nfor i in T.Parallel(4):\n    t[i] = 0  # here", "local array `t`"),
    # Scalars
    ("Y[0] = X[0] / 2  # here", "between integers.*`//`"),
    ("Y[0] = M[0, 0] % 2  # here", "needs integers.*T.fmod"),
    ("Y[0] = M[0, 0] & 1  # here", "T.reinterpret"),
    ("Y[0] = X[0] & 0xFFFF0000  # here", "does not fit in int32"),
    ("Y[0] = X[0] << 32  # here", "shifted by 32"),
    ("Y[0] = X[0] // 0  # here", "divides by zero"),
    ("Y[0] = T.reinterpret(X[0], 'float16')  # here", "32 bits"),
    ("Y[0] = T.cast(X[0], 'flaot32')  # here", "not a dtype.*float32"),
    ("Y[0] = math.exp(M[0, 0])  # here", "T.exp"),
    ("Y[0] = X  # here", "a scalar is needed here, not the buffer `X`"),
    # Buffers
    ("Y[0.5] = 1  # here", "must be an integer"),
    ("M[0] = 1  # here", "needs 2 indices"),
    ("T.copy(X[::2], Y[:4])  # here", "cannot have a step"),
    ("t = tile(X[0])  # here", "known while compiling"),
    ("t = tile(4, scope='texture')  # here", "no memory scope"),
    ("t = tile(4)\nt[4] = 0  # here", r"index 4 is outside axis 0 of `t`"),
    ("t = tile(4)\nfor i in T.Parallel(8):\n    Y[i] = t[i]  # here", "index 7 is outside"),
    ("t = tile(4)\nT.copy(X[0:4], t[2:6])  # here", "index 5 is outside"),
    # Tile operations
    ("T.copy(X, tile(4))  # here", r"\(8,\).*\(4,\)"),
    ("T.copy(X[0:4], tile(8))  # here", r"\(4,\).*\(8,\)"),
    ("T.copy(tile(8), Y[0:4])  # here", r"\(8,\).*\(4,\)"),
    ("T.copy(M, tile(32))  # here", "do not pair up"),
    ("T.copy(X[0], tile(2, 4))  # here", "too few"),
    ("x = X[0]\nT.copy(x, tile(4))  # here", "holds only its value"),
    ("T.gemm(tile(16, 8), tile(16, 8), fragment(16, 16))  # here", "16 x 8 by 16 x 8.*transpose_B"),
    ("T.gemm(M, tile(8, 8), fragment(4, 8))  # here", "`M` is global"),
    ("T.gemm(tile(8, 8), tile(8, 8), tile(8, 8))  # here", "C must be a fragment"),
    ("T.gemm(tile(2, 8, 8), tile(8, 8), fragment(8, 8))  # here", "last two axes"),
    ("T.gemm(tile(8, 8, dtype='float16'), tile(8, 8), fragment(8, 8))  # here", "float16 by float32"),
    ("a = tile(8, 8, dtype='int8')\nT.gemm(a, a, fragment(8, 8))  # here", "make C int32"),
    ("T.reduce_sum(fragment(4, 8), fragment(8), dim=1)  # here", r"gives shape \(4,\)"),
    ("T.reduce_sum(fragment(4, 8), fragment(8), dim=2)  # here", "no axis 2"),
    ("T.reduce_max(M, fragment(4))  # here", "from global `M`"),
    ("T.cumsum(tile(2, 2, 2))  # here", "one or two axes"),
    ("T.cumsum(tile(4), tile(8))  # here", "same shape"),
    ("T.atomic_add(fragment(4)[0], 1)  # here", "global or shared"),
    ("T.atomic_add(tile(4, dtype='int8')[0], 1)  # here", "no atomic add for int8"),
    ("T.atomic_add(Y, X, return_prev=True)  # here", "no one old value"),
    ("T.atomic_load(Y[0], 'release')  # here", "memory order"),
]

FUNCTIONS = [
    ("def main(A):  # here\n    pass", "no annotation"),
    ("def main(A: T.Tensor):  # here\n    pass", "neither a tensor nor a scalar"),
    ("def main(\n    A: T.Tensor((4,), 'flaot'),  # here\n):\n    pass", "not a dtype"),
    ("def main(A: T.Tensor((8 / 2,))):  # here\n    pass", "must be an integer"),
    ("def main(A: T.StridedTensor((4, 4), (1,))):  # here\n    pass", "2 axes but 1 strides"),
    ("def main(*A: T.int32):  # here\n    pass", r"\*args"),
    ("def main(A: T.Tensor(4)):  # here\n    pass", "launches no kernel"),
    ("def main(A: T.Tensor(4)):  # here\n    return A", "cannot return"),
    ("def main(A: T.Tensor(4)):\n    A[0] = 1  # here", "outside any kernel"),
    ("def main(A: T.Tensor(4, 'int32')):\n    with T.Kernel(A[0]):  # here\n        pass", "known at launch"),
    ("def main():\n    with T.Kernel(1, threads=2048):  # here\n        pass", "1024"),
    (
        "def main():\n    with T.Kernel(1):\n        t = T.alloc_shared(4, int)\n"
        "    with T.Kernel(1):\n        T.clear(t)  # here",
        "another kernel.*T.alloc_global",
    ),
]


def check(trace, message):
    with pytest.raises(CompileError, match=f"(?s){message}") as caught:
        trace()
    location = caught.value.location
    assert location.text.endswith("# here") or location.caller.text.endswith("# here")
    assert caught.value.hint and "^" in str(caught.value)


@pytest.mark.parametrize(("body", "message"), BODIES, ids=[message for _, message in BODIES])
def test_a_mistake_in_a_kernel(body, message):
    check(lambda: kernel(body, **NAMES), message)


@pytest.mark.parametrize(("text", "message"), FUNCTIONS, ids=[message for _, message in FUNCTIONS])
def test_a_mistake_in_a_function(text, message):
    check(lambda: execute(f"@T.prim_func\n{text}\n"), message)


@pytest.mark.parametrize(
    "body",
    [
        "for i in T.Parallel(8):\n    if i < 4:\n        Y[i] = t[i]",
        "for i in T.Parallel(8):\n    Y[i] = T.if_then_else(i < 4, t[i], 0)",
        "for i in range(8):\n    if X[i] < 0:\n        break\n    Y[i] = t[i]",
        "for i in range(X[0]):\n    Y[i] = t[i]",
        "for i in range(4):\n    if i >= 4:\n        Y[i] = t[i]",
        "for i in range(0):\n    Y[i] = t[9]",
        "for i in range(8):\n    Y[i] = t[i - i // 2 * 2]",
    ],
)
def test_an_overrun_that_may_never_happen_is_accepted(body):
    assert kernel(f"t = tile(4)\n{body}", **NAMES).kernels


def test_the_language_says_when_it_is_used_outside_a_kernel():
    with pytest.raises(CompileError, match="only while a kernel is being traced"):
        T.alloc_shared(4, "int32")
