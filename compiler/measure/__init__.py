"""Measures what serving costs: held-out rows, float comparators, and the scores of both."""
