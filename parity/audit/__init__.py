"""`audit`: what explains some text that any runtime printed, with no tensors to go by."""
