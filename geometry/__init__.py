"""The 120 unit icosians, the alphabet of weights built from them, and the snaps onto it."""
