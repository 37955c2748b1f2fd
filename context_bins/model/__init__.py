"""The model that the shards came from: its checkpoint, and the settings that a host needs."""
