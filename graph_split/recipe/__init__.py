"""`--recipe`: a rotated copy of the checkpoint, rounded so that its outputs change least. It needs PyTorch."""
