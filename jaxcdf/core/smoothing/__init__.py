"""Local polynomial smoothing: kernels, the weights of the rows, and their step function."""
