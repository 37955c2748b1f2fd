"""Making shards."""

from graph_split.exporter import export

__all__ = ["export"]
