"""Emits the kernels' instantiation files and lookup table, and the ninja file that builds them."""
