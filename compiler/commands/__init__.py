"""The verbs, one a file. `cli.py` and the Python API both call them."""
