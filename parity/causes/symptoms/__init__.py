"""What was observed to be wrong, in the form in which causes are tested against it."""
