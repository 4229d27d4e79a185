"""Every private name of torch that the library uses, each behind a probe."""
