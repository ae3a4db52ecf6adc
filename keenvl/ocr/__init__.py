"""Reading documents with a model: finding them, rendering their pages, and keeping the progress."""
