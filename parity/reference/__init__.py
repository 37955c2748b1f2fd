"""transformers' own model, a layer at a time, checked against itself; and noise floors."""
