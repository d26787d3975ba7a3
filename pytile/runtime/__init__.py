"""Toolchains, the cache, loading, launching and the simulator's driver."""
