"""Making quantised weights, and reading other libraries', in the layout that the kernels take."""
