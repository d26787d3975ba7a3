import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytile import ArgumentError, SimulationError, ops
from pytile.ops import reference
from pytile.ops.entries import linear_cross_entropy as entries

from .comparison import assert_both_ways, assert_rounded, leaves, randn


def labels(classes, *shape, ignored=-100):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, ignored)


def linear(tokens, classes, dtype=torch.bfloat16):
    return randn(tokens, 64, dtype=dtype), randn(classes, 64, dtype=dtype) / 8, labels(classes, tokens)


def check_losses(logits, target, **options):
    found, wanted = (it.cross_entropy(logits, target, reduction="none", **options) for it in (ops, reference))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-4)
    assert_both_ways("cross_entropy", logits, target, reduction="none", roundings=1, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reductions_with_an_ignored_class(on_hopper, reduction):
    assert_both_ways(
        "cross_entropy", randn(3, 9, 256), labels(256, 3, 9, ignored=7), ignore_index=7, reduction=reduction
    )


def test_an_odd_vocabulary_with_smoothing_and_a_cap(device):
    target = torch.tensor([0, 20010, -100, 10048, 10047])
    check_losses(8 * randn(5, 20011), target, label_smoothing=0.2, softcap=10.0)


def test_few_classes_of_which_some_are_masked(on_hopper):
    logits = randn(70, 5, dtype=torch.float32).index_fill(1, torch.tensor(4), -torch.inf)
    check_losses(logits, labels(4, 70).int())


def test_logits_of_over_two_billion_elements(on_hopper):
    if on_hopper == "cpu":
        pytest.skip("needs an H100")
    logits, target = torch.randn(17000, 128256, dtype=torch.bfloat16, requires_grad=True), labels(128256, 17000)
    (gradient,) = torch.autograd.grad(
        losses := ops.cross_entropy(logits, target, reduction="none"), logits, torch.ones(17000)
    )
    (last,) = leaves([logits[-300:]], torch.Tensor.float)
    (wanted := reference.cross_entropy(last, target[-300:], reduction="none")).sum().backward()
    torch.testing.assert_close(losses[-300:], wanted, rtol=1e-5, atol=1e-4)
    assert_rounded(gradient[-300:], last.grad, roundings=1)


def test_a_target_out_of_range_stops_the_kernel(on_hopper):
    if on_hopper != "cpu":
        pytest.skip("a failed assertion ends the CUDA context")
    with pytest.raises(SimulationError, match="a target is out of range"):
        ops.cross_entropy(randn(2, 256), torch.tensor([1, 2**32 + 1]))


def test_a_linear_layer_takes_any_count_of_tokens(device, compilations):
    assert_both_ways("linear_cross_entropy", *linear(9, 256))
    compilations.clear()
    assert_both_ways("linear_cross_entropy", *linear(14, 256), reduction="sum")
    assert not compilations


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_chunks_of_an_odd_vocabulary_with_smoothing_and_a_cap(on_hopper, monkeypatch, reduction):
    monkeypatch.setattr(entries, "_MOST_LOGITS", 48 * 256)
    monkeypatch.setattr(entries, "_TOKEN_STEP", 8)
    sizes, run = [], entries.run_kernel
    monkeypatch.setattr(entries, "run_kernel", lambda logits, *rest: sizes.append(logits.numel()) or run(logits, *rest))
    assert_both_ways("linear_cross_entropy", *linear(131, 251), reduction=reduction, label_smoothing=0.1, softcap=2.0)
    assert max(sizes) <= 48 * 256


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("tokens", [125, 126])
def test_the_smaller_of_two_gradients_is_kept(on_hopper, tokens, reduction):
    x, weight, target = leaves(linear(tokens, 251))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it.nbytes) or it, lambda it: it):
        ops.linear_cross_entropy(x, weight, target, reduction=reduction)
    assert max(saved) <= 251 * 64 * 4
    assert_both_ways("linear_cross_entropy", *linear(tokens, 251), reduction=reduction)


def test_one_compiled_graph_keeps_either_gradient(on_hopper):
    compiled = torch.compile(ops.linear_cross_entropy, backend="aot_eager", dynamic=True, fullgraph=True)
    for tokens, stance in ((9, "default"), (130, "fail_on_recompile")):
        *tensors, target = linear(tokens, 256)
        found, wanted = leaves(tensors), leaves(tensors, torch.Tensor.float)
        with torch.compiler.set_stance(stance):
            compiled(*found, target).backward()
        reference.linear_cross_entropy(*wanted, target).backward()
        assert_rounded(found[1].grad, wanted[1].grad)


@pytest.mark.parametrize("tokens", [9, 130])
def test_float16_gradients_survive_until_the_loss_is_scaled(on_hopper, tokens):
    *tensors, target = linear(tokens, 256, torch.float16)
    found, wanted = leaves(tensors), leaves(tensors, torch.Tensor.float)
    for module, given in ((ops, found), (reference, wanted)):
        (module.linear_cross_entropy(*given, target) * 2.0**16).backward()
    for ours, theirs in zip(found, wanted, strict=True):
        assert_rounded(ours.grad, theirs.grad)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input(on_hopper, frozen):
    assert_both_ways("linear_cross_entropy", *linear(9, 256), constant=[frozen])


@pytest.mark.parametrize("tokens", [0, 9])
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_no_label_counts(on_hopper, name, tokens):
    tensors = leaves(linear(tokens, 256)[:2] if name.startswith("linear") else [randn(tokens, 256)])
    target = torch.full((tokens,), -100)
    assert getattr(ops, name)(*tensors, target, reduction="sum") == 0
    assert (mean := getattr(ops, name)(*tensors, target)).isnan()
    assert not any(it.any() for it in torch.autograd.grad(mean, tensors))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.zeros(3).long(), {}, "target must have the shape of logits"),
        (torch.zeros(2), {}, "target must be torch.int64 or torch.int32"),
        (torch.zeros(2).long(), {"reduction": "batchmean"}, "reduction must be"),
        (torch.zeros(2).long(), {"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        (torch.zeros(2).long(), {"softcap": 0.0}, "softcap must be positive"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises(ArgumentError, match=message):
        ops.cross_entropy(randn(2, 8), target, **options)


def test_checkpointing_works_and_a_second_derivative_is_refused(on_hopper):
    x, weight, target = leaves(linear(9, 256))
    loss = checkpoint(ops.linear_cross_entropy, x, weight, target, use_reentrant=False)
    (d_x,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_rounded(d_x, torch.autograd.grad(reference.linear_cross_entropy(x, weight, target), x)[0].float())
    with pytest.raises(RuntimeError, match="no autograd formula"):
        d_x.square().sum().backward()


def test_float16_with_large_weights(on_hopper):
    x, weight, target = linear(9, 256, torch.float16)
    assert_both_ways("linear_cross_entropy", x / 2048, weight * 2048, target, constant=[1])
