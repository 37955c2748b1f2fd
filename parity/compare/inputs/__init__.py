"""The first question: were a call's inputs right? None of it needs PyTorch."""
