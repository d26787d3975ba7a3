// Stands in for CUDA's header. foreign.h has already declared what the simulator has of it.
