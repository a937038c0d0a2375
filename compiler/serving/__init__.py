"""Sessions: running an artifact on a caller's arrays or text."""
