"""Each of `pytile.ops` against its rival: one of PyTorch's libraries, or TileLang's example of the same job."""
