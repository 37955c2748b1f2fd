"""Says how wrong values were made of the right ones, with no catalogue of mistakes."""
