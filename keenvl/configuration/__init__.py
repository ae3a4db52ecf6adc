"""One file a family: its published config in, one description of the decoder out."""
