"""The command that writes a kernel out for C++ programs."""
