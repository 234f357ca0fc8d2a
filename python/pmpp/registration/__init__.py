"""Turns an `Op` into `torch.ops.pmpp.<op>`: overloads, shared checks and the choice of back end."""
