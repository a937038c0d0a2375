"""The kernels of the maps."""
