"""A partial evaluator over the syntax tree: Python values are computed now, and device values become IR."""

# The language re-exports two names from here, so it must start loading first, whichever package is asked for.
import pytile.language  # noqa: F401
