"""The tile IR: nodes, dtypes, what statements read and write, integer analysis and a printer."""
