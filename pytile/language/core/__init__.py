"""What every other part builds on: the trace, dtypes, device values and buffers."""
