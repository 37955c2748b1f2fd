"""Making shards."""

from graph_split.exporter import export
from graph_split.quantizing.measuring import Quantization
from graph_split.splitter import split

__all__ = ["Quantization", "export", "split"]
