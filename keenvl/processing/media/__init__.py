"""Reading pictures, documents and videos as people save them."""
