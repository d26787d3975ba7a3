"""Parameters, allocations, views and layouts."""
