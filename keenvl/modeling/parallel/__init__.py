"""Tensor and expert parallelism: one model, split among the ranks of a `torchrun`."""
