"""From ids and logits alone: which host faults are named, and how often a healthy app is accused."""
