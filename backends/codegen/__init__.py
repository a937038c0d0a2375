"""Emits LLVM IR for a schedule."""
