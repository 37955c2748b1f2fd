"""Making a trace: running the shards on chosen tokens."""
