"""Every operator under opcheck, torch.compile and CUDA graphs."""

import inspect
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pytile import ArgumentError, JITKernel, ops
from pytile.ir.walk import variables

from .comparison import assert_rounded, leaves, randn


def below(limit, *shape, dtype=torch.int32):
    return torch.randint(limit, shape, dtype=dtype)


def qkv(queries, keys):
    return randn(2, queries, 4, 64), *randn(2, 2, keys, 2, 64)


def fp8(*shape):
    return randn(*shape, dtype=torch.float8_e4m3fn)


def experts():
    return randn(4, 144, 64) / 8, randn(4, 64, 72) / 8


FLEX = {"enable_gqa": True, "score_mod": lambda score, b, h, query, key: score.tanh() - (query - key) / 8}
# Each gives new data at each call, lengths and indices included.
CALLS = {
    "attention": lambda: (qkv(20, 30), {"causal": True}),
    "block_sparse_attention": lambda: ((*qkv(100, 100), torch.rand(2, 4, 2, 2) < 0.7), {"causal": True}),
    "block_sparse_decode": lambda: ((*qkv(1, 200), below(7, 2, 2, 4), below(200, 2)), {"block_size": 32}),
    "cross_entropy": lambda: ((randn(2, 5, 256), below(256, 2, 5, dtype=torch.int64)), {}),
    "cumsum": lambda: ((randn(2, 5, 256),), {}),
    "decode_attention": lambda: ((*qkv(2, 400), below(400, 2)), {"score_block_size": 32, "splits": 3}),
    "dequant_matmul": lambda: (
        (randn(5, 640), below(256, 72, 320, dtype=torch.uint8), below(8, 72, 20, dtype=torch.uint8) + 120),
        {"format": "mxfp4"},
    ),
    "experts": lambda: ((randn(16, 64), below(4, 16, 2, dtype=torch.int64), torch.rand(16, 2), *experts()), {}),
    "flex_attention": lambda: (tuple(it.transpose(1, 2) for it in qkv(20, 30)), FLEX),
    "gated_mlp": lambda: ((randn(2, 8, 64), *randn(2, 136, 64) / 8, randn(64, 136) / 8), {}),
    "grouped_matmul": lambda: ((randn(20, 40), randn(2, 24, 40).mT, below(20, 3).sort().values), {}),
    "layer_norm": lambda: ((randn(2, 5, 256), *randn(2, 256)), {}),
    "linear_cross_entropy": lambda: ((randn(9, 64), randn(256, 64) / 8, below(256, 9, dtype=torch.int64)), {}),
    "mamba_chunk_scan": lambda: (
        (randn(2, 5, 2, 64), torch.rand(2, 5, 2), -torch.rand(2), *randn(2, 2, 5, 1, 128)),
        {},
    ),
    "matmul": lambda: ((randn(2, 6, 1288), randn(16, 1288).T), {"split_k": 2}),
    "mla_decode": lambda: ((randn(2, 16, 576), randn(2, 300, 576), below(300, 2)), {}),
    "moe": lambda: ((randn(16, 64), randn(4, 64), *experts()), {"top_k": 2}),
    "nvfp4_matmul": lambda: (
        (*below(256, 2, 9, 64, dtype=torch.uint8), *torch.rand(2, 9, 8).to(torch.float8_e4m3fn)),
        {},
    ),
    "rms_norm": lambda: ((randn(2, 5, 256), randn(256)), {}),
    "rope": lambda: ((randn(2, 5, 3, 64), *torch.rand(2, 5, 32)), {}),
    "route": lambda: ((randn(16, 4),), {"top_k": 2}),
    "scaled_matmul": lambda: ((fp8(9, 336), fp8(200, 336).T, torch.rand(9, 3), torch.rand(3, 2)), {}),
    "softmax": lambda: ((randn(2, 5, 256),), {}),
    "sparse_matmul": lambda: ((*ops.compress_sparse(randn(24, 128) * (torch.arange(128) % 2)), randn(128, 8)), {}),
    "sparse_mla": lambda: ((randn(2, 2, 12, 112), randn(2, 20, 112), below(22, 2, 2, 9)), {"value_dim": 80}),
    "vertical_slash_attention": lambda: ((*qkv(100, 100), *below(100, 2, 2, 4, 5)), {}),
}
# With how many of their first arguments may have a gradient.
DIFFERENTIABLE = dict.fromkeys(("attention", "flex_attention", "matmul", "grouped_matmul", "sparse_mla"), 3)
DIFFERENTIABLE |= dict.fromkeys(("cross_entropy", "linear_cross_entropy", "layer_norm", "rms_norm", "softmax"), 3)
DIFFERENTIABLE |= {"experts": 5, "gated_mlp": 4, "moe": 4, "rope": 1, "route": 1}
each_operator = pytest.mark.parametrize("name", CALLS)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "pytile":
            self.calls.append((operator, args, torch._C._current_graph_task_id() < 0))
        return operator(*args, **kwargs or {})


def detached(tensor, keeps_gradient):
    return tensor.detach().requires_grad_(keeps_gradient and tensor.requires_grad)


def with_gradients(function, name, tensors, options):
    if name not in DIFFERENTIABLE:
        return tree_leaves(function(*tensors, **options))
    tensors = *leaves(tensors[: DIFFERENTIABLE[name]]), *tensors[DIFFERENTIABLE[name] :]
    out = tree_leaves(function(*tensors, **options))[0]
    return [out, *torch.autograd.grad(out, [it for it in tensors if it.requires_grad], out.detach())]


def assert_same(results, expected):
    """Some gradients are summed in no fixed order."""
    for result, wanted in zip(results, expected, strict=True):
        assert_rounded(result, wanted.float(), roundings=1)


def test_each_has_a_reference_with_its_arguments():
    assert list(CALLS) == ops.reference.__all__
    assert set(ops.__all__) - set(CALLS) == {
        "accelerate",
        "compress_sparse",
        "custom_op",
        "reference",
        "register_with_transformers",
    }
    for name in CALLS:
        own, reference = (inspect.signature(getattr(it, name)).parameters.values() for it in (ops, ops.reference))
        assert [(it.name, it.kind, it.default) for it in own] == [(it.name, it.kind, it.default) for it in reference]


@each_operator
def test_opcheck(on_hopper, name, monkeypatch):
    # opcheck looks for changes to the inputs with allclose, which takes no fp8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.float(), b.float(), **options))
    with Recorder() as recorder:
        with_gradients(getattr(ops, name), name, *CALLS[name]())
    assert (len(recorder.calls) > 1) == (name in DIFFERENTIABLE) or name == "route"
    # `moe` has no operators of its own.
    for operator, arguments, is_forward in recorder.calls if name != "moe" else ():
        detach = partial(detached, keeps_gradient=is_forward and name != "route")
        arguments = tree_map_only(torch.Tensor, detach, arguments)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@each_operator
def test_torch_compile(on_hopper, name):
    operator, call = getattr(ops, name), CALLS[name]()
    backend = "inductor" if on_hopper == "cuda" else "aot_eager"  # which builds no C++
    compiled = torch.compile(operator, fullgraph=name != "flex_attention", dynamic=True, backend=backend)
    assert_same(with_gradients(compiled, name, *call), with_gradients(operator, name, *call))


@each_operator
def test_a_cuda_graph_follows_new_data(on_hopper, name):
    if on_hopper == "cpu":
        pytest.skip("needs an H100")
    operator, (tensors, options) = getattr(ops, name), CALLS[name]()
    with_gradients(operator, name, tensors, options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_gradients(operator, name, tensors, options)
    for _ in range(2):
        for tensor, fresh in zip(tensors, CALLS[name]()[0], strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert_same(results, with_gradients(operator, name, tensors, options))


@each_operator
def test_forward_mode_is_refused(name):
    tensors, options = CALLS[name]()
    at, primal = next((at, it) for at, it in enumerate(tensors) if it.is_floating_point())

    def call(dual):
        return getattr(ops, name)(*tensors[:at], dual, *tensors[at + 1 :], **options)

    with pytest.raises(ArgumentError, match="no forward-mode derivative"):
        torch.func.jvp(call, (primal,), (primal.clone(),))


def test_forward_mode_is_refused_after_a_plain_call(on_hopper):
    ops.softmax(x := randn(10, 256))
    with pytest.raises(ArgumentError, match="no forward-mode derivative"):
        torch.func.jvp(ops.softmax, (x,), (x.clone(),))


@each_operator
def test_torch_func_grad_is_refused(name):
    tensors, options = CALLS[name]()
    at, primal = next((at, it) for at, it in enumerate(tensors) if it.is_floating_point())

    def call(tensor):
        return getattr(ops, name)(*tensors[:at], tensor, *tensors[at + 1 :], **options)

    for transformed, given in (call, primal), (torch.func.vmap(call), primal[None]):
        with pytest.raises(ArgumentError, match="cannot differentiate a custom operator"):
            torch.func.vjp(transformed, given)


def test_torch_func_may_use_what_it_does_not_differentiate(on_hopper):
    x = randn(2, 5, 256)
    assert torch.equal(torch.func.grad(lambda gain: (gain * ops.softmax(x)).sum())(x.clone()), ops.softmax(x))
    assert torch.equal(torch.func.vmap(ops.softmax)(x), ops.softmax(x))


@each_operator
def test_no_size_that_may_be_large_lies_on_a_short_axis_of_a_grid(on_hopper, name, monkeypatch):
    """The second and third axes take at most 65,535 blocks."""
    kernels, launch = [], JITKernel.__call__
    monkeypatch.setattr(JITKernel, "__call__", lambda self, *args: kernels.append(self) or launch(self, *args))
    with_gradients(getattr(ops, name), name, *CALLS[name]())
    short_axes = [axis for kernel in kernels for it in kernel.program.launches for axis in it.grid[1:]]
    assert kernels and {var.name for axis in short_axes for var in variables(axis)} <= {"splits"}


@each_operator
def test_a_number_in_place_of_a_tensor_is_named(name):
    operator, (tensors, options) = getattr(ops, name), CALLS[name]()
    signature = inspect.signature(operator)
    given = signature.bind(*tensors, **options).arguments
    for parameter in signature.parameters.values():
        if parameter.annotation in (torch.Tensor, torch.Tensor | None):
            with pytest.raises((ArgumentError, RuntimeError), match=rf"(?s)\b{parameter.name}\b.* type '?float"):
                operator(**given | {parameter.name: 2.0})
