"""The vision towers and projectors, on shared blocks."""
