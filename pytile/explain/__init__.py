"""What the compiler did with a kernel, line by line. Only the command line uses it."""
