"""Plain calls of kernels and jit functions under torch.compile, torch.export and make_fx."""

import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounter
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import pytile
import pytile.language as T
from pytile import ops
from pytile.jit.graphs import launches
from pytile.runtime import devices

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning", "ignore::DeprecationWarning")

DEVICE = "cuda" if devices.current_capability() else "cpu"
OFFSET = 0
NUMPY_WIDTH = np.int64(8)


@dataclass
class Options:
    sign: int = 1


@pytile.jit(out_idx=[0, 2])
def split(width):
    n = T.dynamic("n")

    @T.prim_func
    def main(Odd: T.Tensor((n, width)), X: T.Tensor((2 * n, width)), Even: T.Tensor((n, width)), gain: T.float32):
        with T.Kernel(n, threads=32) as row:
            for j in T.Parallel(width):
                Even[row, j] = X[2 * row, j] * gain
                Odd[row, j] = X[2 * row + 1, j]

    return main


@pytile.jit
def add_into(X, Y, Unused=None, amount: T.int32 = 0, options=None):
    n, width = T.dynamic("n"), T.const("width")
    X: T.Tensor((n, width), "float32")
    Y: T.Tensor((n, width), "float32")
    Unused: T.Tensor((1,), "float32")
    with T.Kernel(n, threads=32) as row:
        for j in T.Parallel(width):
            Y[row, j] += (options.sign if options else 1) * X[row, width - 1 - j] + amount + OFFSET


class Model(torch.nn.Module):
    """It has a kernel with outputs, and one that works in place on an intermediate, on an input and on a buffer."""

    def __init__(self):
        super().__init__()
        self.split = split(8)
        self.register_buffer("total", torch.zeros(2, 8, device=DEVICE))

    def forward(self, x, state):
        odd, even = self.split(x.t().contiguous().sin(), state.shape[0] / x.shape[1])
        before = even * 2
        add_into(odd, even, amount=x.shape[1])
        add_into(even, state)
        add_into(even[:2], self.total)
        return before + even


def model_inputs(n):
    return torch.randn(8, 2 * n, device=DEVICE), torch.randn(n, 8, device=DEVICE)


def check_model(run, sizes):
    for n in sizes:
        x, state = model_inputs(n)
        rows = x.t().sin()
        even = rows[::2] / 2 + rows[1::2].flip(1) + 2 * n
        expected = rows[::2] + even, state + even.flip(1)
        assert_close((run(x, state), state), expected)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Inductor does not keep the strides of tensors in a list")
def test_a_model_under_inductor_with_dynamic_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # By default, probing the CPU and precompiling headers would take most of the time.
    quick = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    options = {name: quick[name] for name in torch._inductor.list_options() if name in quick}
    plain, model = Model(), Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options=options)
    check_model(compiled, [3])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_model(compiled, [5, 12])
    plain.total.copy_(model.total)
    x, state = model_inputs(7)
    assert_close(compiled(x, state.clone()), plain(x, state))
    assert_close(model.total, plain.total)


def test_an_exported_model_runs_here_and_in_another_process(tmp_path):
    n = torch.export.Dim("n", min=3)
    for strict in False, True:
        program = torch.export.export(Model(), model_inputs(4), dynamic_shapes=({1: 2 * n}, {0: n}), strict=strict)
        check_model(program.module(), [3, 6])
    functional = program.run_decompositions({})
    check_model(functional.module(), [5])
    signature = functional.graph_signature
    assert [*signature.user_inputs_to_mutate.values(), *signature.buffers_to_mutate.values()] == ["state", "total"]

    torch.export.save(program, tmp_path / "model.pt2")
    x, state = model_inputs(9)
    torch.save((x, state.clone(), Model()(x, state), state), tmp_path / "data.pt")
    script = """import pytile.ops, torch
x, state, *expected = torch.load("data.pt")
torch.testing.assert_close([torch.export.load("model.pt2").module()(x, state), state], expected)"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
def test_make_fx(options):
    def model(x, state):
        odd, even = split(x.shape[0])(x.t().contiguous().sin(), 0.5)
        before = even * 2
        add_into(odd, even, amount=x.shape[1])
        add_into(even, state)
        return before + even

    check_model(make_fx(model, **options)(*model_inputs(3)), [3, 5] if "tracing_mode" in options else [3])


def test_scalars_that_are_computed_from_sizes_stay_symbolic():
    def model(x):
        y, rows = x.clone(), x.shape[0]
        add_into(x, y, amount=rows > 4)
        return y, *(split(8)(x, gain)[1] for gain in (1 / rows, rows, rows > 4))

    x, larger = torch.randn(4, 8, device=DEVICE), torch.randn(6, 8, device=DEVICE)
    assert_close(make_fx(model, tracing_mode="symbolic")(x)(larger), model(larger))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(larger), model(larger))


def test_make_fx_checks_a_static_value_that_is_computed_from_a_size():
    def model(x):
        add_into(x, y := x.clone(), options=Options(x.shape[0] - 3))
        return y

    graph = make_fx(model, tracing_mode="symbolic")(x := torch.randn(4, 8, device=DEVICE))
    assert_close(graph(x), model(x))
    with pytest.raises(RuntimeError, match="compiled for a static value of 1, which has changed"):
        graph(torch.randn(6, 8, device=DEVICE))


class Shape(NamedTuple):
    rows: int
    width: int


@pytest.mark.parametrize("spell", [lambda shape: shape, lambda shape: Shape(*shape)], ids=["Size", "NamedTuple"])
def test_a_dynamic_shape_as_a_static_argument(spell):
    @pytile.jit(out_idx=[0, 2])
    def by_shape(shape):
        return split.get_tir(shape[1])

    compiled = torch.compile(lambda x: by_shape(spell(x.shape))(x, 2.0), fullgraph=True, dynamic=True, backend="eager")
    for rows in 4, 6:
        x = torch.randn(rows, 8, device=DEVICE)
        assert_close(compiled(x), [x[1::2], 2 * x[::2]])


def test_a_kernel_in_a_branch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: split(8)(x, 2.0)[1], lambda x: x[1::2] + 1, (x,))

    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.rand(4, 8, device=DEVICE)
    assert_close((compiled(x), compiled(-x)), (2 * x[::2], 1 - x[1::2]))


def test_more_written_tensors_than_any_overload_names(monkeypatch):
    monkeypatch.delitem(launches._BY_WRITES, 2)
    graph = make_fx(lambda x: split(8)(x, 2.0))(x := torch.randn(4, 8, device=DEVICE))
    assert "writes_list" in graph.code
    assert_close(torch.compile(graph, fullgraph=True, backend="aot_eager")(x), [x[1::2], 2 * x[::2]])


def test_compiled_code_follows_a_dtype_that_changes():
    convert = torch.compile(lambda x, dtype: x.to(dtype.as_torch()), fullgraph=True, backend="eager")
    assert [convert(torch.ones(1), it).dtype for it in (T.float16, T.int8)] == [torch.float16, torch.int8]


def test_attributes_and_settings_in_compiled_code():
    def model(x):
        kernel = split.with_settings(verbose=False)(8)
        return kernel(x, 1.0)[1].to(kernel.params[0].torch_dtype()) + kernel.params[1].shape[1] + len(repr(kernel))

    x = torch.randn(4, 8, device=DEVICE)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("find", "message"),
    [
        (lambda: split.get_tir(8), "cannot put JITFunction.get_tir in the graph"),
        (lambda: pytile.compile(split(8).prim_func), "cannot put compile in the graph"),
        (lambda: split.compile(NUMPY_WIDTH), "NumPy value"),
    ],
)
def test_a_method_still_runs_after_its_graph_break(find, message):
    def model(x):
        return x + len(find().params)

    with pytest.raises(Unsupported, match=message):
        torch.compile(model, fullgraph=True, backend="eager")(torch.zeros(1))
    assert torch.compile(model, backend="eager")(torch.zeros(1)).item() == 4


def test_jit_trace_is_refused():
    with pytest.raises(pytile.ArgumentError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: split(8)(x, 1.0), torch.ones(2, 8, device=DEVICE))


def test_aliased_arguments_and_scalars():
    def aliased(x, gain):
        y = x + 1
        add_into(y, y)
        add_into(y[:2], y[1:3], None, True, Options(-1))
        return *split.compile(x.shape[1])(y, gain), y

    compiled = torch.compile(aliased, fullgraph=True, dynamic=True, backend="aot_eager")
    for gain in 2.0, float("inf"), -3:
        x = torch.randn(4, 8, device=DEVICE)
        assert_close(compiled(x, gain), aliased(x, gain))


def test_an_unsigned_scalar_keeps_all_its_bits():
    @pytile.jit
    def halve(seed: T.uint64, count: T.int32):
        Y = T.empty((count + 1,), "int64")
        with T.Kernel(count + 1, threads=1) as i:
            Y[i] = seed // 2
        return Y

    assert make_fx(lambda: halve(2**64 - 2, 1))()().tolist() == [2**63 - 1] * 2


def test_a_graph_follows_what_the_jit_function_reads(monkeypatch):
    counter, options = CompileCounter(), Options()
    compiled = torch.compile(lambda x, y: add_into(x, y, options=options), fullgraph=True, backend=counter)
    for offset, sign, graphs in (0, 1, 1), (0, 1, 1), (5, 1, 2), (0, -1, 3), (0, 1, 3):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        options.sign = sign
        compiled(x := torch.ones(2, 8, device=DEVICE), y := torch.zeros_like(x))
        assert (y.unique().item(), counter.frame_count) == (offset + sign, graphs)


def test_closures_with_the_same_code_are_told_apart():
    @pytile.jit
    def fill(value):
        Y = T.empty((1,), "int32")
        with T.Kernel(1, threads=1):
            Y[0] = value()
        return Y

    def giving(number):
        return lambda: number

    compiled = torch.compile(lambda value: fill(value), fullgraph=True, backend="eager")
    assert [compiled(value).item() for value in (giving(2), giving(3))] == [2, 3]


def test_a_change_in_the_compiled_code_breaks_the_graph(monkeypatch):
    options = Options()

    def by_global(x, y):
        global OFFSET
        OFFSET = 5
        add_into(x, y)

    def by_attribute(x, y):
        options.sign = -1
        add_into(x, y, options=options)

    x = torch.ones(2, 8, device=DEVICE)
    for function, expected in (by_global, 6), (by_attribute, -1):
        monkeypatch.setitem(globals(), "OFFSET", 0)
        with pytest.raises(Unsupported, match="the compiled code has changed"):
            torch.compile(function, fullgraph=True, backend="eager")(x, x.clone())
        torch.compile(function, backend="eager")(x, y := torch.zeros_like(x))
        assert y.unique().item() == expected


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Dynamo guards the identity of whatever is called")
def test_kernels_share_a_graph_only_if_they_are_alike():
    counter, x = CompileCounter(), torch.ones(2, 8, device=DEVICE)
    compiled = torch.compile(lambda kernel, y: kernel(x, y, None, 0), fullgraph=True, backend=counter)
    for sign, graphs in (1, 1), (1, 1), (-1, 2):
        compiled(pytile.compile(add_into.get_tir(width=8, options=Options(sign))), y := torch.zeros_like(x))
        assert (y.unique().item(), counter.frame_count) == (sign, graphs)


def test_gradients_are_a_plain_calls():
    class Halves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return split(8)(x, 3.0)[1]

        @staticmethod
        def backward(ctx, gradient):
            doubled = gradient.repeat_interleave(2, 0)
            scaled = split(8)(doubled, 3.0)[1]
            return torch.stack([scaled, torch.zeros_like(scaled)], 1).flatten(0, 1)

    def loss(x):
        unseen = x * 2
        add_into(x, unseen)
        return Halves.apply(x).square().sum() + unseen.square().sum(), split(8)(x, 1.0)[0]

    def spoiled(x):
        saved = x.exp()
        add_into(x, saved)
        return saved.sum()

    x = torch.randn(4, 8, device=DEVICE, requires_grad=True)
    value, detached = torch.compile(loss, fullgraph=True, backend="aot_eager")(x)
    assert_close(torch.autograd.grad(value, x), torch.autograd.grad(loss(x)[0], x))
    assert not detached.requires_grad
    for function in spoiled, torch.compile(spoiled, fullgraph=True, backend="aot_eager"):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            function(x).backward()


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_tuned_function_is_tuned_while_tracing(tracer):
    @pytile.autotune(configs=[{"options": Options(-1)}, {"options": Options(1)}], ref_prog=reference, warmup=1, rep=1)
    @pytile.jit
    def tuned(X, options=None):
        n = T.dynamic("n")
        X: T.Tensor((n, 8), "float32")
        Y = T.empty((n, 8), "float32")
        with T.Kernel(n, threads=32) as row:
            for j in T.Parallel(8):
                Y[row, j] = options.sign * X[row, j]
        return Y

    x, state = torch.randn(3, 8, device=DEVICE), torch.get_rng_state()
    if tracer == "compile":
        traced = torch.compile(tuned, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        traced = make_fx(lambda x: tuned(x), tracing_mode="symbolic")(x)
    assert_close(traced(x), x)
    assert torch.equal(state, torch.get_rng_state())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(traced(x := torch.randn(5, 8, device=DEVICE)), x)


def reference(x):
    return x.clone()


def test_what_no_graph_can_hold():
    @T.prim_func
    def through_a_table(Addresses: T.Tensor((1,), "int64"), Y: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            Y[0] = T.make_tensor(Addresses[0], (1,))[0]

    @T.prim_func
    def only_reads(X: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            T.print(X[0])

    kernel, x = pytile.compile(through_a_table, out_idx=1), torch.full((1,), 7.0, device=DEVICE)
    table = torch.tensor([x.data_ptr()], device=DEVICE)
    with pytest.raises(Unsupported, match="through a pointer"):
        torch.compile(kernel, fullgraph=True, backend="eager")(table)
    assert torch.compile(lambda: kernel(table) + 1, backend="eager")().item() == 8
    for function, arguments, message in [
        (kernel, [table], "through a pointer"),
        (pytile.compile(only_reads), [x], "writes no tensor"),
        (split(8), [x], r"arguments are \(X, gain\)"),
        (split(8), [x, 1.0], "X must have rank 2"),
        (split(8), [x.expand(2, 8), x], "gain must be a number"),
    ]:
        with pytest.raises(pytile.ArgumentError, match=message):
            make_fx(lambda: function(*arguments))()  # noqa: B023


@pytile.jit
def add_to_both():
    rows = T.Tensor((2, 8))

    @T.prim_func
    def main(First: rows, Second: rows):
        with T.Kernel(2, threads=32) as row:
            for j in T.Parallel(8):
                First[row, j] += 100
                Second[row, j] += 1000

    return main


@pytest.mark.parametrize("shares_input", [False, True])
@pytest.mark.parametrize("way", ["static", "dynamic", "inference", "export", "custom_op"])
def test_views_of_an_input_with_a_storage_offset_are_written_in_place(way, shares_input):
    call = ops.custom_op(f"tests::both_{shares_input}", add_to_both()) if way == "custom_op" else add_to_both()

    class Step(torch.nn.Module):
        def forward(self, x, y):
            call(x[1:3], (x if shares_input else y).view(3, 2, 8)[2])
            return x.sum()

    def allocated():
        return [torch.randn(12, 8, device=DEVICE) for _ in range(2)]

    def inputs(memory, start):
        return tuple(it[start : start + 6] for it in memory)

    if way == "export":
        step = torch.export.export(Step(), inputs(allocated(), 2)).run_decompositions().module()
    else:
        step = torch.compile(Step(), fullgraph=True, dynamic=way == "dynamic", backend="aot_eager")
    for start in (2, 4):
        memory = allocated()
        expected = [it.clone() for it in memory]
        x, y = inputs(expected, start)
        x[1:3] += 100
        (x if shares_input else y)[4:] += 1000
        with torch.inference_mode(way == "inference"):
            step(*inputs(memory, start))
        assert_close(memory, expected)


@pytest.mark.parametrize("way", ["static", "dynamic", "inference", "export", "custom_op"])
def test_an_input_that_was_traced_at_offset_zero_may_move(way):
    call = ops.custom_op("tests::both_moved", add_to_both()) if way == "custom_op" else add_to_both()
    graphs = []

    class Step(torch.nn.Module):
        def forward(self, x):
            call(x[0], x[2])  # torch addresses these by their storage offsets
            return x.sum()

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    if way == "export":
        step = torch.export.export(Step(), (torch.randn(3, 2, 8, device=DEVICE),)).run_decompositions().module()
    else:
        step = torch.compile(Step(), fullgraph=True, dynamic=way == "dynamic", backend=aot_autograd(fw_compiler=keep))
    for start in (0, 2, 1, 0):
        expected = (memory := torch.randn(6, 2, 8, device=DEVICE)).clone()
        expected[start] += 100
        expected[start + 2] += 1000
        with torch.inference_mode(way == "inference"):
            step(memory[start : start + 3])
        assert_close(memory, expected)
    assert way == "export" or (len(graphs) == 2 and "new_empty" not in graphs[0].code)  # at 0, nothing is copied
