"""The CPU back end: gloo, and kernels that Numba compiles for the machine they run on."""
