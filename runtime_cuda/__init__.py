"""Serves on an NVIDIA GPU through the driver API alone."""
