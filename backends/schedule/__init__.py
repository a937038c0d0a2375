"""Turns a served program into typed steps over flat vectors."""
