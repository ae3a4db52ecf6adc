"""The KV cache and the captured decode step. This package is handed a model, and imports none."""
