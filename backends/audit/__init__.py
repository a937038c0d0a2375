"""Checks that machine code has no float, multiply, divide or library call."""
