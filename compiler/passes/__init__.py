"""Passes over float IR. Each takes a valid program and gives one."""
