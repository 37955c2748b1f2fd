"""Any decoder of transformers, taken apart: its stages, its weights, and what its own `forward` hands each layer.

The reference and the tracing exporter both start from this. It needs PyTorch, so it is imported only by those.
"""
