import torch

from pytile import ops


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_rounded(result, reference, roundings=3):
    """Each element is within a few roundings to its dtype, of its own size or of a typical element's."""
    assert result.shape == reference.shape
    finite = reference.detach()[reference.isfinite()]
    typical = float(finite.square().mean().sqrt()) if finite.numel() else 0
    step = roundings * max(torch.finfo(result.dtype).eps, 1e-5)
    torch.testing.assert_close(result.float(), reference, rtol=step, atol=step * typical)


def leaves(tensors, convert=lambda it: it):
    return [
        convert(it).detach().requires_grad_() if it is not None and it.is_floating_point() else it for it in tensors
    ]


def assert_both_ways(name, *tensors, constant=(), roundings=3, **options):
    """An operator's first result and its gradients, for a random gradient of it. `constant` has positions."""

    def run(module, convert):
        given = [
            old if at in constant else it
            for at, (it, old) in enumerate(zip(leaves(tensors, convert), tensors, strict=True))
        ]
        out = getattr(module, name)(*given, **options)
        out = out[0] if isinstance(out, tuple) else out
        d_out = torch.randn(out.shape, generator=torch.Generator(out.device).manual_seed(1)).bfloat16().to(out.dtype)
        return out, *torch.autograd.grad(out, [it for it in given if it is not None and it.requires_grad], d_out)

    for found, wanted in zip(run(ops, lambda it: it), run(ops.reference, torch.Tensor.float), strict=True):
        lowest = max(
            (it.dtype for it in tensors if it is not None and it.is_floating_point()),
            key=lambda it: torch.finfo(it).eps,
        )
        assert_rounded(found.to(lowest), wanted, roundings)
