"""Numbers that a backend or a precision gets wrong."""
