"""A whole decode step of a Nemotron-H model in one launch."""
