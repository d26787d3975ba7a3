import torch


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
