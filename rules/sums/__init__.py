"""D25 and D30 on sums of products, however they are spelled."""
