"""Turns a stage of weights, given as a sparse matrix, into one map."""
