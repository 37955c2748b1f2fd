"""The catalogue of causes. Each module is one cause, and is found without being listed anywhere."""
