"""Each operator as PyTorch sees it: its argument checks, its choice of tiles, its fake rule and its gradient."""
