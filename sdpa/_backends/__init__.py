"""The ways to run a problem. `sdpa._dispatch` holds their order."""
