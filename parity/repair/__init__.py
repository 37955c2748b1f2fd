"""Taking faults away: in memory, to see what that recovers, and in a copy of the bundle."""
