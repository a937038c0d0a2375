"""Projective codebooks."""
