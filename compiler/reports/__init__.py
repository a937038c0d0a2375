"""What the verbs give back, as text, JSON and HTML."""
