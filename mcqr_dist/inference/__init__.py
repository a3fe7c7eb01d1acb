"""Standard errors, the bootstrap and tests. Everything here returns plain arrays."""
