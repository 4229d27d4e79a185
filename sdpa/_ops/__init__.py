"""Makes the operators at home in PyTorch: fakes, derivatives, batching and FLOP counts."""
