"""Inputs whose sums are exact in any order, and outputs that show what was never written."""

import torch


def whole(*shape, dtype="float32", low=-3, high=4):
    return torch.randint(0 if dtype.startswith("u") else low, high, shape).to(getattr(torch, dtype))


def poisoned(*shape, dtype="float32"):
    dtype = getattr(torch, dtype)
    return torch.full(shape, float("nan") if dtype.is_floating_point else 111).to(dtype)


def assert_equal(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0, equal_nan=False)
