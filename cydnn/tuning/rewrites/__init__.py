"""Ways that run a convolution as an equal one, with copies around it."""
