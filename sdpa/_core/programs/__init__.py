"""Score and mask functions as small typed programs, which every backend can run."""
