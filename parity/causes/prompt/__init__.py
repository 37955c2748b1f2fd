"""Mistakes in making a prompt, and in ending an answer."""
