"""Float shards to integer ones: ranges, rounding, the QDQ graphs, and what they lose."""
