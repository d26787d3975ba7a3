"""Each operator in plain torch, with the same arguments. All compute and return float32, and autograd works on them."""
