"""`keenvl ocr`."""
