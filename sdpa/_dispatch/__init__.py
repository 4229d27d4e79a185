"""Takes a problem to the backend that serves it."""
