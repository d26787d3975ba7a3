"""Each mistake is refused at its own line, which is marked `# here`, with the cause and a way out."""

import math
import re

import pytest

import pytile
import pytile.language as T
from pytile.errors import CompileError
from tests.frontend.snippets import execute, indented, kernel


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
    ("n = 0\nif X[0] > 0:\n    n = 1\nY[0] = n  # here", "device block that has ended", "T.alloc_var"),
    ("if X[0] > 0:\n    n = 1\nelse:\n    n = 2\nY[0] = n  # here", "device block that has ended", "T.alloc_var"),
    ("for i in range(4):\n    x = X[i]\nY[0] = x  # here", "device block that has ended", "T.alloc_var"),
    ("n = 0\nfor i in range(8):\n    Y[i] = n\n    n += 1  # here", "next iteration", "T.alloc_var"),
    ("s = X[0]\nfor i in range(8):\n    if i > 2:\n        s = s + X[i]  # here", "next iteration", "T.alloc_var"),
    ("a, b = tile(4), tile(4)\nfor i in range(8):\n    a, b = b, a  # here", "next iteration", "T.alloc_var"),
    (
        "s = X[0]\nfor i in range(8):\n    Y[i] = s\n    if i > 2:\n        s = X[i]  # here",
        "next iteration",
        "T.alloc_var",
    ),
    (
        "s = X[0]\nfor i in range(8):\n    is_new = i > 0 and X[i] > s\n    if is_new:\n"
        "        s = X[i]  # here\n        Y[0] = s",
        "next iteration",
        "T.alloc_var",
    ),
    (
        "s = X[0]\nfor i in range(8):\n    if i > 2:\n        Y[i] = s\n    else:\n        s = X[i]  # here",
        "next iteration",
        "T.alloc_var",
    ),
    (
        "s = X[0]\nfor i in range(8):\n    Y[i] = s\n    for s in range(2):\n        Y[s] = 0\n    s = X[i]  # here",
        "next iteration",
        "T.alloc_var",
    ),
    ("n = 0\nwhile n < 4:\n    n += 1  # here", "read and then assigned", "T.alloc_var"),
    ("totals = [0]\nfor i in range(8):\n    totals[0] += X[i]  # here", "changes a Python object once", "T.alloc_var"),
    (
        "kept = []\nfor i in range(8):\n    kept.append(i)\nY[0] = kept[0]  # here",
        "`i` has no value here",
        "T.alloc_var",
    ),
    ("Y[0] = T.dynamic('n')  # here", "`n` has no value here", "parameter's shape"),
    ("Y[0] = nowhere  # here", "`nowhere` is not defined", "spelling"),
    ("Y[0] = later  # here\nlater = 1", "read before it is assigned", "assign it first"),
    ("T.reduce_summ(X, Y)  # here", "no attribute 'reduce_summ'", "did you mean `reduce_sum`"),
    # Control flow
    ("if X[0] > 0:\n    return  # here", "`return` cannot be under", "T.thread_return"),
    ("Y[0] = early_return(X[0])", "`return` cannot be under", "T.alloc_var"),
    ("Y[0] = plain_branch(X[0])", "cannot branch", "@T.macro"),
    ("Y[0] = X[0] > 0 and bump(Y[1]) > 0  # here", "may skip", "`if` statement"),
    (
        "Y[0] = T.if_then_else(X[0] > 0, T.atomic_add(Y[1], 1, return_prev=True), 0)  # here",
        "may be skipped",
        "under an `if`",
    ),
    ("def again():\n    again()  # here\nagain()", "RecursionError", "static condition"),
    ("bump(3)  # here", "cannot be assigned to", "T.alloc_var"),
    ("while True:  # here\n    Y[0] = 1", "never ends", "add a `break`"),
    ("for i in range(4):  # here\n    pass\nelse:\n    pass", "loop's `else`", "set a flag"),
    ("for i in T.Parallel(4):\n    break  # here", "no `break`", "`continue`"),
    ("for i, j in T.grid(4, 4):\n    break  # here", "which loop", "nest T.serial"),
    ("for i in (1, 2):\n    if X[i] > 0:\n        break  # here", "expanded while compiling", "T.serial"),
    ("for i in T.unroll(4):\n    Y[i] = [1, 2, 3, 4][i]  # here", "known while compiling", "T.static_range"),
    ("for i in T.unroll(4, explicit=True, unroll_factor=2):  # here\n    pass", "exclude each other", "only one"),
    ("for i in T.serial(0, 4, 0):  # here\n    pass", "step cannot be zero", "`while`"),
    ("for i, j in T.Parallel(4):  # here\n    pass", "1 values cannot be unpacked into 2", "one name to each"),
    ("for i in X[0]:  # here\n    pass", "cannot be iterated", "T.serial"),
    ("Y[0] = sum(X[i] for i in T.serial(4))  # here", "only in a `for` statement", "use `range`"),
    ("T.Kernel(1)  # here", "does nothing", "in a `with`"),
    ("with T.Kernel(1):  # here\n    pass", "inside another", "close the first"),
    ("with T.If(X[0] > 0):  # here\n    Y[0] = 1", "other than its arms", "T.Then"),
    ("for t in T.thread_binding(64, thread='threadIdx.x'):  # here\n    pass", "kernel has 1", "T.Kernel"),
    ("class Inner:  # here\n    pass", "`class` is not supported", "plain Python"),
    ("try:  # here\n    if X[0]:\n        X.nope\nexcept Exception:\n    pass", "leaves a device block", "inside that"),
    ("try:\n    Y[0] = X[0] / 2  # here\nexcept Exception:\n    pass", "between integers", "`//`"),
    ("for i in range(2):\n    try:  # here\n        break\n    finally:\n        Y[0] = 1", "`finally`", "move it out"),
    ("match X[0]:  # here\n    case 1:\n        pass", "on the device", "`elif`"),
    ("x = 1\ndel x\nY[0] = x  # here", "`x` was deleted", "assign it again"),
    ("x = X[0]\nfor i in range(2):\n    y = x + 1\n    del x  # here\n    x = y", "next iteration", "T.alloc_var"),
    ("s = X[0]\nfor i in T.Parallel(8):\n    s += X[i]  # here", "next iteration", "T.alloc_var"),
    (
        "s = X[0]\nfor i in T.Parallel(8):\n    for k in range(2):\n        s += X[k]  # here\n        Y[i] = s",
        "next iteration",
        "T.alloc_var",
    ),
    ("T.make_tensor(T.cast(T.address_of(X), 'int64') + 4, 2)  # here", "a parameter's address", "itself"),
    ("Y[0] = T.cast(T.address_of(tile(4)), 'int64')  # here", "only a tensor's address", "slice"),
    ("T.Layout((4, 4), lambda i, j: (i, i ^ j)).inverse()  # here", "can be inverted", "of its own"),
    ("Y[0] = {}['key']  # here", "KeyError", "runs as Python"),
    ("raise ValueError('bad size')  # here", "ValueError: bad size", "runs as Python"),
    ("T.assume(8 < 4)  # here", "assumption is false", "check the sizes"),
    ("T.PersistentTileScheduler(2, 2, stateful=False).init(0)  # here", "no current tile", "coord"),
    ("T.PersistentTileScheduler(2, 2, swizzle_size=0)  # here", "at least 1", "pass 1"),
    ("n = T.const('n')  # here", "only in an eager", "T.dynamic"),
    ("T.sync_threads(3, 32)  # here", "32 of 1 threads", "whole warps"),
    # Parallel loops
    ("for i in T.Parallel(4):\n    T.thread_return()  # here", "cannot return from T.Parallel", "`continue`"),
    ("for i in T.Parallel(4):\n    T.copy(X, Y)  # here", "inside T.Parallel", "T.serial"),
    ("for i in T.Parallel(4):\n    if i < 2:\n        T.sync_threads()  # here", "inside T.Parallel", "T.serial"),
    (
        "for i in T.Parallel(4):\n    if i:\n        continue\n    T.sync_threads()  # here",
        "`continue`",
        "end the loop",
    ),
    (
        "v = T.alloc_var('int32')\nfor i in T.Parallel(4):\n    v = i\n    T.sync_threads()  # here\n    Y[i] = v",
        "`v` belongs to a thread",
        "end the loop",
    ),
    ("for i in T.Parallel(4):\n    for k in T.Pipelined(4):  # here\n        pass", "T.Pipelined cannot", "T.serial"),
    (
        "for i in T.Parallel(4):\n    Y[i] = 0\n    for j in T.Parallel(8):  # here\n        M[i, j] = 0",
        "whole of its body",
        "one loop",
    ),
    ("for i in T.Parallel(4):\n    for j in T.Parallel(i):  # here\n        M[i, j] = 0", "cannot depend", "one loop"),
    (
        "t = tile(4, scope='local')\nfor i in T.Parallel(4):\n    t[i] = 0  # here",
        "local array `t`",
        "T.alloc_fragment",
    ),
    # Scalars
    ("Y[0] = X[0] / 2  # here", "between integers", "`//`"),
    ("Y[0] = M[0, 0] % 2  # here", "needs integers", "T.fmod"),
    ("Y[0] = M[0, 0] & 1  # here", "needs integers", "T.reinterpret"),
    ("Y[0] = X[0] & 0xFFFF0000  # here", "does not fit in int32", "uint32"),
    ("Y[0] = X[0] << 32  # here", "shifted by 32", "wider"),
    ("Y[0] = X[0] // 0  # here", "divides by zero", "divisor"),
    ("Y[0] = T.reinterpret(X[0], 'float16')  # here", "32 bits", "T.cast"),
    ("Y[0] = T.cast(X[0], 'flaot32')  # here", "not a dtype", "float32"),
    ("Y[0] = math.exp(M[0, 0])  # here", "Python cannot compute", "T.exp"),
    ("Y[0] = X  # here", "a scalar is needed here, not the buffer `X`", "T.Parallel"),
    # Buffers
    ("Y[0.5] = 1  # here", "must be an integer", "`//`"),
    ("M[0] = 1  # here", "needs 2 indices", "`:`"),
    ("T.copy(X[::2], Y[:4])  # here", "cannot have a step", "T.Parallel"),
    ("t = tile(X[0])  # here", "known while compiling", "Python numbers"),
    ("t = tile(4, scope='texture')  # here", "no memory scope", "shared.dyn"),
    ("t = tile(4)\nt[4] = 0  # here", "index 4 is outside axis 0 of `t`", "enlarge"),
    ("t = tile(4)\nfor i in T.Parallel(8):\n    Y[i] = t[i]  # here", "index 7 is outside", "shorten the loop"),
    ("t = tile(4)\nT.copy(X[0:4], t[2:6])  # here", "index 5 is outside", "slice"),
    ("t = fragment(4)\nT.clear(t)\nfor i in T.Parallel(8):\n    Y[i] = t[i]  # here", "index 7 is outside", "enlarge"),
    # Tile operations
    ("T.copy(X, tile(4))  # here", r"\(8,\).*\(4,\)", "same shape"),
    ("T.copy(tile(8), Y[0:4])  # here", r"\(8,\).*\(4,\)", "same shape"),
    ("T.copy(X[0:5], tile(4))  # here", "5 elements do not match 4", "same shape"),
    ("T.copy(M, tile(32))  # here", "do not pair up", "same shape"),
    ("T.copy(X[0], tile(2, 4))  # here", "too few", "T.Parallel"),
    ("x = X[0] + 1\nT.copy(x, tile(4))  # here", "a point of one is needed", "no arithmetic"),
    ("T.gemm(tile(16, 8), tile(16, 8), fragment(16, 16))  # here", "16 x 8 by 16 x 8", "transpose_B"),
    ("T.gemm(M, tile(8, 8), fragment(4, 8))  # here", "`M` is global", "T.alloc_shared"),
    ("T.gemm(tile(8, 8), tile(8, 8), tile(8, 8))  # here", "C must be a fragment", "T.alloc_fragment"),
    ("T.gemm(tile(2, 8, 8), tile(8, 8), fragment(8, 8))  # here", "last two axes", "leading axis"),
    ("T.gemm(tile(8, 8, dtype='float16'), tile(8, 8), fragment(8, 8))  # here", "float16 by float32", "convert one"),
    ("a = tile(8, 8, dtype='int8')\nT.gemm(a, a, fragment(8, 8))  # here", "int8 into float32", "make C int32"),
    ("T.reduce_sum(fragment(4, 8), fragment(8), dim=1)  # here", r"gives shape \(4,\)", "check `dim`"),
    ("T.reduce_sum(fragment(4, 8), fragment(8), dim=2)  # here", "no axis 2", "below 2"),
    ("T.reduce_max(fragment(4, 4), M[0, 0:4])  # here", "to global `M`", "T.copy"),
    ("T.im2col(M, tile(4, 4), 0, 0, 3, 1, 1, 1)  # here", "four axes", "image, y, x, channel"),
    ("T.im2col(tile(1, 2, 2, 4, scope='global'), tile(4, 4), 0, 0, 3, 1, 1, 0)  # here", "does not fit", "pad the"),
    ("T.cumsum(tile(2, 2, 2))  # here", "one or two axes", "one slice"),
    ("T.cumsum(tile(4), tile(8))  # here", "cannot fill", "same shape"),
    ("T.atomic_add(fragment(4)[0], 1)  # here", "global or shared", "T.alloc_shared"),
    ("T.atomic_add(tile(4, dtype='int8')[0], 1)  # here", "no atomic add for int8", "32 bits"),
    ("T.atomic_add(Y, X, return_prev=True)  # here", "no one old value", "T.Parallel"),
    ("T.atomic_load(Y[0], 'release')  # here", "memory order", "acquire"),
]

FUNCTIONS = [
    ("def main(A):  # here\n    pass", "no annotation", "T.Tensor"),
    ("def main(A: T.Tensor):  # here\n    pass", "neither a tensor nor a scalar", "T.Tensor"),
    ("def main(\n    A: T.Tensor((4,), 'flaot'),  # here\n):\n    pass", "not a dtype", "float32"),
    ("def main(A: T.Tensor((8 / 2,))):  # here\n    pass", "must be an integer", "`//`"),
    ("def main(A: T.StridedTensor((4, 4), (1,))):  # here\n    pass", "2 axes but 1 strides", "one stride"),
    ("def main(*A: T.int32):  # here\n    pass", "a list of annotations", "* count"),
    ("def main(A: T.Tensor(4)):  # here\n    pass", "launches no kernel", "T.Kernel"),
    ("def main(A: T.Tensor(4)):  # here\n    return A", "cannot return", "tensor parameter"),
    ("def main(A: T.Tensor(4)):\n    A[0] = 1  # here", "outside any kernel", "T.Kernel"),
    (
        "def main(A: T.Tensor(4, 'int32')):\n    with T.Kernel(A[0]):  # here\n        pass",
        "known at launch",
        "T.dynamic",
    ),
    ("def main():\n    with T.Kernel(1, threads=2048):  # here\n        pass", "threads=2048", "1024"),
    (
        "def main():\n    with T.Kernel(1):\n        t = T.alloc_shared(4, int)\n"
        "    with T.Kernel(1):\n        T.clear(t)  # here",
        "another kernel",
        "T.alloc_global",
    ),
]

EAGER = [
    ("return A  # here", "only what T.empty gave it", "T.empty"),
    ("C = T.empty(4)  # here", "`C` is never returned", "T.alloc_global"),
    ("C = T.empty(4)\nreturn C, C  # here", "returned twice", "each output once"),
    ("C = T.empty(T.dynamic('n'))  # here", "known at launch", "T.dynamic sizes of the parameters"),
    ("with T.Kernel(1):\n    C = T.empty(4)  # here", "inside a kernel", "move T.empty above"),
]

# These trace, and are refused when the work is laid out over the threads.
SCHEDULES = [
    (
        """
        a, acc, level = tile(32, 32, dtype="float16"), fragment(32, 32), fragment(32)
        T.clear(a)
        T.clear(level)
        T.gemm(a, a, acc, clear_accum=True)
        for i in T.Parallel(32):  # here
            for j in T.serial(32):
                level[i] = T.max(level[i] + acc[i, j], 0.0)
        T.copy(level, Y)
        """,
        "thread-distributed fragment",
        "T.reduce_sum",
    ),
    ("for i in range(T.get_thread_binding()):\n    T.sync_threads()  # here", "all threads must reach", "move it out"),
    (
        "if Y[T.get_thread_binding()] > 0:\n    T.thread_return()\nT.clear(Y)  # here",
        "all threads must reach",
        "same in every thread",
    ),
]


def mistakes(table):
    return pytest.mark.parametrize(("text", "cause", "way_out"), table, ids=[cause for _, cause, _ in table])


def check(build, cause, way_out):
    with pytest.raises(CompileError) as caught:
        build()
    error, location = caught.value, caught.value.location
    assert location.file == __file__ or location.file.startswith("<cell-")
    assert location.text.endswith("# here") or location.caller.text.endswith("# here")
    assert re.search(cause, error.cause) and way_out in error.hint
    assert all(part in str(error) for part in (f"{location.file}:{location.line}", "^", error.cause, error.hint))


@mistakes(BODIES)
def test_a_mistake_in_a_kernel(text, cause, way_out):
    check(lambda: kernel(text, **NAMES), cause, way_out)


@mistakes(FUNCTIONS)
def test_a_mistake_in_a_function(text, cause, way_out):
    check(lambda: execute(f"@T.prim_func\n{text}\n"), cause, way_out)


@mistakes(EAGER)
def test_a_mistake_in_an_eager_function(text, cause, way_out):
    header = "def main(A):\n    A: T.Tensor(4)\n    with T.Kernel(1):\n        T.clear(A)\n"
    check(pytile.jit(execute(header + indented(text, 1))["main"]).get_tir, cause, way_out)


def test_a_mistake_in_an_annotation_is_not_blamed_on_its_constant():
    @pytile.jit
    def main(A):
        N = T.const("N")
        A: T.Tensor((N,), "flaot32")  # here

    check(main.get_tir, "not a dtype", "float32")


@mistakes(SCHEDULES)
def test_a_mistake_in_a_schedule(arch, text, cause, way_out):
    header = "@T.prim_func\ndef main(Y: T.Tensor(32)):\n    with T.Kernel(1, threads=128):\n"
    function = execute(header + indented(text, 2), **NAMES)["main"]
    check(lambda: arch.compile(function), cause, way_out)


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
