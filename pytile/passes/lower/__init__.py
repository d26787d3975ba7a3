"""Passes that leave only what one thread does: plain loops, element accesses and calls of templates."""
