"""The commands of `python -m sdpa`."""
