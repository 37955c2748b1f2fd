"""Gathering what the earlier rooms found into a report."""
