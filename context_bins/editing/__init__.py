"""Changing the files of a copy of a bundle, as little as will do, and so that each change can be taken back."""
