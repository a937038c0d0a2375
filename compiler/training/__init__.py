"""The training audit: D23 and D25 on what PyTorch really runs, forward and backward."""
