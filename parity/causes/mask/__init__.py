"""Mistakes in the attention mask."""
