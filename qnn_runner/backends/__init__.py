"""Backends: named buffers, and graph calls on them."""
