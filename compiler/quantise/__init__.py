"""Choosing the served weights."""
