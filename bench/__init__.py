"""Benchmarks. `python -m bench --help` lists the parts."""
