"""How gradients become changes to the weights. `rule` is the place to start."""
