"""One emitter, in Python on llvmlite, for every target."""
