"""The three questions for every call, and what they covered."""
