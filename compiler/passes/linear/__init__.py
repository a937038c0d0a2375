"""Finds which values are linear in an earlier value, and with what matrix, whatever ops spell them."""
