"""The ways to run a problem. `sdpa._dispatch.ranking` holds their order."""
