"""Logits with nothing seen between them and the ids: explanations compete for them."""
