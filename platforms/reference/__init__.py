"""Plain-torch kernels. They run on every device and define what a faster kernel must compute."""
