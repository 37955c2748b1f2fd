"""`--recipe`: work on the float graphs' weights before they are rounded. It goes by the wiring, and needs PyTorch."""
