"""Episodes: a model's turns, and the tools and environments that answer them."""
