"""The result as plain data, and its renderings."""
