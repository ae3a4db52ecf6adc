"""A prompt's layout, its masks, and the arguments of a forward pass."""
