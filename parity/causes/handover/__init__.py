"""Mistakes in passing ids, hidden states and logits on."""
