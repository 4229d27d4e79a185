"""Attention over a sequence that is sharded across the ranks."""
