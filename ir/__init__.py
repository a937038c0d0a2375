"""The IR: typed ops, the verifier, the text form and the artifact file."""
