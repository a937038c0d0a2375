"""Turns a transformer that reads a whole text into a program that does the work of one token at a time."""
