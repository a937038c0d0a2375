"""Engines that run a served program, and the cache of their machine code."""
