"""One folder per vendor, and the reference kernels that all of them can run."""
