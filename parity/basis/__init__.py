"""The map between the shards' tensors and PyTorch's."""
