"""`pmpp.sample`: a token for each row of logits, from a seed and a step of its own."""
