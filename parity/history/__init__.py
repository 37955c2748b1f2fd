"""From a trace to what the host did: which token each row and slot holds."""
