"""Plugging into transformers: the Auto classes, the pipeline, and bundled code."""
