"""The passes that spare bounds checks and repeated loads."""

import pytest

import pytile.language as T
from pytile import passes
from pytile.analysis.dependence import Dependences
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.effects import read, touched
from pytile.ir.expressions import Load, Select
from pytile.ir.statements import For, If, Invoke, Let, Parallel, Store
from pytile.ir.walk import statements
from tests.passes.harness import buffer, every, leaves_alone, only, parts, run_pass

N = T.dynamic("n")


def has_guards(where):
    return bool(every(If, where) or parts(Select, where) or every(Invoke, where, name="copy_or_zero"))


def tiled(body, tile=512):
    @T.prim_func
    def main(X: T.Tensor((N,)), Y: T.Tensor((N,)), Index: T.Tensor((N,), "int32")):
        with T.Kernel(T.ceildiv(N, tile), threads=32) as block:
            for i in T.Parallel(tile):
                body(X, Y, Index, block * tile + i)

    return main


@T.macro
def plain(X, Y, Index, at):
    Y[at] = X[at]


@T.macro
def masked(X, Y, Index, at):
    is_inside = at >= 3 and at < N
    if is_inside:
        Y[at] = X[at - 3]


@T.macro
def by_window(X, Y, Index, at):
    Y[at] = X[at - at % 4]


@T.macro
def by_data(X, Y, Index, at):
    if Y[0] > 0:
        X[Index[0] % 7 * at] = 1


@pytest.mark.parametrize(("body", "first"), [(plain, 0), (masked, 3), (by_window, 3)])
def test_skip_interior_guards_frees_just_the_tiles_that_are_inside(body, first):
    function = tiled(body)
    (branch,) = run_pass(passes.skip_interior_guards, function).after.body
    assert only(Parallel, branch.otherwise).at_edge
    (kernel,) = function.kernels
    (size,) = function.params[0].shape
    for n in (511, 512, 513, 1023, 1024, 1100):
        for block in range(-(-n // 512)):
            is_inside = first <= block * 512 and block * 512 + 512 <= n
            assert evaluate(branch.condition, {kernel.blocks[0]: block, size: n}) == is_inside
    (lowered,) = run_pass(passes.tidy, function).after.body
    assert not has_guards(lowered.then) and has_guards(lowered.otherwise)


def test_skip_interior_guards_leaves_short_loops_and_those_that_depend_on_data():
    assert leaves_alone(passes.skip_interior_guards, tiled(plain, tile=128))
    assert leaves_alone(passes.skip_interior_guards, tiled(by_data))
    assert leaves_alone(passes.skip_interior_guards, tiled(plain), interior_tiles=False)


def scaling(after_the_loop=lambda S: None):
    @T.prim_func
    def main(A: T.Tensor((N, 256), "float16"), S: T.Tensor((N, 4)), Bias: T.Tensor((N,)), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            part, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.serial(4):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, part, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += part[i, j] * S[i, k] + Bias[5]
            after_the_loop(S)
            T.copy(total, C)

    return main


def test_hoist_loads_loads_each_element_once_and_before_the_wait():
    after = run_pass(passes.hoist_loads, scaling(), "sm_90a").after
    (mainloop,) = (it for it in after.body if isinstance(it, For) and every(Invoke, it, name="WarpgroupGemm"))
    fill = only(For, mainloop.body, body=(only(Store, mainloop, buffer=buffer("S_held", mainloop)),))
    assert fill.extent.value == 2 and [it.buffer.name for it in parts(Load, mainloop)].count("S") == 1
    assert mainloop.body.index(fill) < mainloop.body.index(only(Invoke, mainloop, name="WarpgroupGemm"))
    assert buffer("Bias", after) not in read(mainloop)


def test_hoist_loads_holds_nothing_for_long_when_it_is_switched_off():
    after = run_pass(passes.hoist_loads, scaling(), "sm_90a", load_hoisting=False).after
    order = list(statements(after.body))
    first = next(it for it in order if isinstance(it, Let | Store) and buffer("Bias", after) in read(it))
    assert order.index(first) > order.index(only(Invoke, after, name="wgmma_await"))


@T.macro
def overwrite(S):
    S[0, 0] = 1


def test_hoist_loads_leaves_a_tensor_that_is_written():
    after = run_pass(passes.hoist_loads, scaling(overwrite), "sm_90a").after
    assert not any(it.buffer.name == "S_held" for it in parts(Load, after))


@pytest.mark.parametrize("is_changed", [False, True])
def test_name_loads_lets_an_assumption_on_a_variable_hold_until_it_changes(is_changed):
    @T.prim_func
    def main(X: T.Tensor((N,)), Y: T.Tensor((32,)), start: T.int32):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            at = T.alloc_var("int32", start + tx)
            T.assume(0 <= at < N)
            for _ in T.serial(start):
                Y[tx] += X[at]
                if is_changed:
                    at += 1

    assert has_guards(run_pass(passes.tidy, main).after) == is_changed


@T.macro
def nothing(X, Y, Flag, pointer):
    pass


@T.macro
def barrier(X, Y, Flag, pointer):
    T.sync_threads()


@T.macro
def grid_barrier(X, Y, Flag, pointer):
    T.sync_grid()


@T.macro
def earlier_kernel(X, Y, Flag, pointer):
    T.pdl_sync()


@T.macro
def spin(X, Y, Flag, pointer):
    while T.atomic_load(Flag[0]) == 0:
        pass


@T.macro
def raw_store(X, Y, Flag, pointer):
    T.make_tensor(pointer, (4,), "float32")[0] = 1


@T.macro
def raw_load(X, Y, Flag, pointer):
    Y[0] = T.make_tensor(pointer, (4,), "float32")[0]


@T.macro
def imported(X, Y, Flag, pointer):
    T.evaluate(T.call_extern("int32", "anything", pointer))


@T.macro
def aliased(X, Y, Flag, pointer):
    T.annotate_restrict_buffers(X, Y)


@pytest.mark.parametrize(
    ("step", "read_only", "unaliased"),
    [
        (nothing, "X", "XY"),
        *((step, "X", "X") for step in (barrier, grid_barrier, raw_load)),
        *((step, "", "") for step in (earlier_kernel, spin, raw_store, imported, aliased)),
    ],
)
def test_which_tensors_are_read_only_or_restrict(step, read_only, unaliased):
    @T.prim_func
    def main(X: T.Tensor((32,)), Y: T.Tensor((32,)), Flag: T.Tensor((1,), "int32"), pointer: T.ptr):
        with T.Kernel(1, threads=32):
            step(X, Y, Flag, pointer)
            T.copy(X, Y)

    dependences = Dependences(main.kernels[0], main.may_overlap)
    assert {it.name for it in dependences.read_only} == set(read_only)
    assert {it.name for it in dependences.unaliased} == set(unaliased)


def test_a_tensor_that_only_dead_code_uses_is_neither_loaded_nor_measured():
    length = T.dynamic("length")

    @T.prim_func
    def main(Absent: T.Tensor((length,)), Y: T.Tensor((8, 512))):
        with T.Kernel(4, threads=32) as block:
            for i, j in T.Parallel(2, 512):
                Y[block * 2 + i, j] = 1
                if block > 7:
                    Y[block * 2 + i, j] = Absent[i] + Absent[j]

    after = run_pass(passes.tidy, main).after
    assert {it.name for it in touched(*after.body) if it.scope == "global"} == {"Y"} and not has_guards(after)
