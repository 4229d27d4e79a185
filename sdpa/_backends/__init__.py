"""The ways to run a problem. `sdpa._dispatch.plan` holds their order."""
