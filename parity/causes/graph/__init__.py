"""Weights and maths in a graph that are not the model's."""
