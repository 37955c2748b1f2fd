"""Causes in the recurrent state of a hybrid model."""
