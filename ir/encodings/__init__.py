"""How served weights and their products are defined, bit for bit."""
