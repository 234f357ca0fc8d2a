"""How each op meets autograd, `vmap`, autocast and DTensor: `rules.<op>.RULES`."""
