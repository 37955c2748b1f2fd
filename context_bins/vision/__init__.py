"""A model's eyes: what it does with a picture, and its encoder in PyTorch."""
