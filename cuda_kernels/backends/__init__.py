"""Where kernels run: on a GPU, or in Numba's simulator."""
