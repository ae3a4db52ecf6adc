"""Making quantised weights, in the layouts that the kernels read."""
