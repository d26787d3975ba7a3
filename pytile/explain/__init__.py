"""What the compiler did with a kernel, line by line."""
