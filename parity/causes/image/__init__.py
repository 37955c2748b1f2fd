"""Causes in how a picture is prepared, and in where its rows go."""
