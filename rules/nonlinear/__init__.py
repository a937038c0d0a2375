"""D23 and D25 on functions: softmax and the banned activations."""
