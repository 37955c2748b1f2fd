"""The checks that fill the table. Each gives rows, and notes on what it saw."""
