"""Evidence from what a runtime has saved: the ids, and every layer's keys and values."""
