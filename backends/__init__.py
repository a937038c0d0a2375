"""Everything that runs or inspects a served program: the NumPy reference, the LLVM emitter and the audit."""
