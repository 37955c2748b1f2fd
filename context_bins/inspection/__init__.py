"""What shows in a bundle without running it."""
