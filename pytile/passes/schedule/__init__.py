"""Passes that choose instructions and overlap loads with arithmetic, while operations are still whole tiles."""
