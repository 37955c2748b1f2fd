"""Mistakes in keeping keys and values."""
