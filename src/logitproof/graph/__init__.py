"""A model as a list of steps, and the two tables of arithmetic that run them."""
