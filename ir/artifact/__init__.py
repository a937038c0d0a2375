"""The artifact file, and the safe reading and writing of files."""
