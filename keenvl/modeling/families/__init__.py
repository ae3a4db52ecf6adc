"""One file a family: its tower, how its processor's output is read, and its checkpoint names."""
