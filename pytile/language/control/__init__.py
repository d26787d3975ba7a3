"""Launches, loops and branches."""
