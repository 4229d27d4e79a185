"""What the CUDA and Triton backends share."""
