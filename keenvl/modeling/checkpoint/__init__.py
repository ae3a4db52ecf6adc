"""Reading and writing weights in a checkpoint's own layout."""
