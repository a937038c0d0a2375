"""From float IR to the integer primitives."""
