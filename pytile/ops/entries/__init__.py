"""Each operator as PyTorch sees it: the checks of its arguments, its choice of tiles, its fake rule and its gradient."""
