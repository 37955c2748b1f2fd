"""What each tensor of a graph means, and how graphs chain into pipelines."""
