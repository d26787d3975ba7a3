"""The tile IR: nodes, dtypes, integer analysis, a printer and a verifier."""
