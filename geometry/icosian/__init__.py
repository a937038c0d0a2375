"""The icosians, the alphabet of weights, and the snaps to it."""
