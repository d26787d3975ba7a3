"""IR to C++. `kernels.compile_program` brings in every pass, so only a cache miss imports it."""
