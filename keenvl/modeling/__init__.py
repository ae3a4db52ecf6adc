"""The shared decoder, the towers, and each family's wiring. `keenvl.kernels` has the legend of shape letters."""
