"""Exporting a decoder that has no entry in `families`, by following transformers' own `forward`. It needs PyTorch."""
