"""Served programs in other formats, each of which gives the reference's integers."""
