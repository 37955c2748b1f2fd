"""Applying a fix and running again, to measure what it recovers."""
