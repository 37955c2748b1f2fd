"""Reading a folder as a bundle, in our layout or somebody else's."""
