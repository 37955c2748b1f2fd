"""A bundle as AI Hub hands it out: shared weights, several contexts, and a metadata.json without graph names."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from context_bins import compile_bundle, open_bundle
from graph_split import export

# Written by qai-hub-models for these very shapes. `make interop-exporters` checks that it still is.
METADATA = Path(__file__).parents[1] / "fixtures/ai_hub_metadata.json"
# With 19 tokens and 3 more, a run takes three of the four graphs of each file.
SIZES = {"shards": 2, "chunk": 8, "context": 40, "smaller_contexts": [20]}


@dataclass(frozen=True)
class Download:
    checkpoint: Path
    scratch: Path

    @cached_property
    def source(self):
        return open_bundle(export(self.checkpoint, self.scratch / "onnx", **SIZES))

    @cached_property
    def linked(self):
        """With its manifest, which has the names that the compiler gave."""
        return open_bundle(compile_bundle(self.source, self.scratch / "linked", share_weights=True))

    @cached_property
    def twins(self):
        """For each linked graph, the same one in a file of its own, which the emulator can run."""
        apart = open_bundle(compile_bundle(self.source, self.scratch / "apart"))
        return dict(zip(self.linked.graphs, apart.graphs, strict=True))

    @cached_property
    def folder(self):
        (folder := self.scratch / "download").mkdir()
        for path in self.linked.folder.glob("*.bin"):
            shutil.copy(path, folder)
        shutil.copy(METADATA, folder / "metadata.json")
        return folder

    def open(self):
        return open_bundle(self.folder, model=self.checkpoint)

    def true_name(self, graph):
        shape = graph.shard, graph.width, graph.context
        [same] = [each for each in self.linked.graphs if (each.shard, each.width, each.context) == shape]
        return same.binary.graph_name
