"""The decoder's building blocks. Their names are those of transformers, so adapters move both ways."""
