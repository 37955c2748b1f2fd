"""Qualcomm's Genie: running a bundle under it, and reading the state that it saves."""
