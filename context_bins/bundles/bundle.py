"""A bundle: the pipelines of one model, with what the host needs to drive them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from context_bins.bundles.manifest import Verify
from context_bins.contract.graphs import GLOBAL, SLIDING, Encoder, Graph, GroupName, Pipeline
from context_bins.contract.images import Images
from context_bins.contract.tables import Table
from context_bins.findings import Finding, QnnRunnerError
from context_bins.model.checkpoint import Checkpoint, ModelRef, find_checkpoint
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings


@dataclass(frozen=True)
class Options:
    """What the user says about a bundle. It counts for more than anything in the folder."""

    model: str | Path | None = None
    chunk: int | None = None
    context: int | None = None
    rope_theta: float | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    verify: Verify = "hashes"
    precision: str | None = None
    template: str | None = None
    assume_shapes: bool = False  # for looking only: dynamic shapes get any size that fits
    adapter: str | Path | None = None
    sdk: Path | None = None
    variant: str | None = None  # such as q4f16, or a file's name
    image_size: tuple[int, int] | None = None  # width and height


@dataclass(frozen=True)
class Bundle:
    """What `open_bundle` gives. Pipelines are ordered by context, and within it from widest to narrowest."""

    folder: Path  # or a GGUF file, which needs none
    pipelines: tuple[Pipeline, ...]
    settings: Settings
    model: ModelRef | None
    text_folders: tuple[Path, ...]  # where config and tokenizer files are looked for, in order
    options: Options
    precision: str | None = None
    notes: tuple[Finding, ...] = ()
    exported_from: ModelRef | None = None  # as bundle.json has it, whatever --model says
    unchosen: tuple[Pipeline, ...] = ()  # those that --chunk and --context left out
    unopened_binaries: tuple[Path, ...] = ()  # that a runtime would load, and of which no graph could be read
    encoder: Encoder | None = None  # of images. It is in no pipeline

    @property
    def graphs(self) -> list[Graph]:
        return [graph for pipeline in self.pipelines for graph in pipeline.graphs]

    @property
    def all_graphs(self) -> list[Graph]:
        return [*filter(None, [self.encoder]), *self.graphs]

    @property
    def images(self) -> Images | None:
        return self.pipelines[0].graphs[0].images

    def seeing(self, images: Images) -> "Bundle":
        """With their rows as further tokens."""

        def of_graph(graph: Graph) -> Graph:
            lookups = [
                replace(each, table=replace(each.table, images=images))
                if each.table and each.role == "embedding"
                else each
                for each in graph.lookups
            ]
            return replace(graph, lookups=tuple(lookups), images=images)

        return replace(self, pipelines=tuple(Pipeline(tuple(map(of_graph, each.graphs))) for each in self.pipelines))

    @property
    def shards(self) -> int:
        return max(graph.shard for graph in self.graphs)

    @property
    def context(self) -> int:
        return self.pipelines[-1].context

    @property
    def vocabulary(self) -> int:
        return self.pipelines[0].graphs[-1].exit.shape[-1]

    @property
    def group_names(self) -> set[GroupName]:
        return {group.name for graph in self.graphs for group in graph.groups}

    @property
    def has_states(self) -> bool:
        """Whether some of its layers are recurrent."""
        return self.pipelines[0].has_states

    @property
    def carries(self) -> bool:
        """Whether more than the hidden state crosses a cut, so that no later shard can run by itself."""
        return any(graph.carried_in for graph in self.graphs)

    @property
    def tables(self) -> list[Table]:
        return list({each.table: None for graph in self.graphs for each in graph.lookups if each.table})

    def require_graphs(self) -> None:
        if self.graphs[0].weights_file:
            raise QnnRunnerError(
                f"{self.folder} holds no graphs, and only llama.cpp runs it. Give it to `inspect`, or to `parity` "
                "with --llama-cpp or --dump."
            )

    def require_tables(self) -> None:
        for lookup in (each for graph in self.graphs for each in graph.lookups):
            if lookup.table is None:
                raise QnnRunnerError(
                    f"The graphs take `{lookup.spec.name}`, and {self.folder} lacks the {lookup.role} table to fill it "
                    "from. Put the file there that its Genie config names as lut-path, or embedding_weights.raw."
                )
            if lookup.table.spec.shape[0] < self.vocabulary:
                raise QnnRunnerError(
                    f"{lookup.table.path} has {lookup.table.spec.shape[0]} rows of {lookup.table.spec.dtype} for a "
                    f"vocabulary of {self.vocabulary}. Copy it again, and check its datatype in the Genie config."
                )

    @property
    def weight_bits(self) -> int | None:
        """The fewest bits of any weight, if the bundle says that it is quantized."""
        found = re.match(r"w(\d+)", self.precision or "")
        return int(found[1]) if found else None

    @property
    def activation_bits(self) -> int | None:
        """None if they are floats. NPU toolchains use 16 where nothing says otherwise."""
        found = re.fullmatch(r"w\d+(?:a(\d+)|fp\d+)", self.precision or "")
        return 16 if found is None else int(found[1]) if found[1] else None

    @property
    def rope(self) -> Rope:
        return self.group_rope(GLOBAL)

    def group_rope(self, group: GroupName) -> Rope:
        rope = self.settings.sliding_rope if group == SLIDING else self.settings.rope
        if rope is None and group == SLIDING:
            raise QnnRunnerError(f"{self.folder} does not say which RoPE its sliding layers have. Pass --model MODEL.")
        if rope is None:
            raise QnnRunnerError(
                f"{self.folder} does not say how to compute position_ids_cos and position_ids_sin. "
                "Pass --model MODEL, or --rope-theta."
            )
        return rope

    def group_window(self, group: GroupName) -> int | None:
        """That the host's mask applies."""
        if group == SLIDING and self.settings.sliding_window is None:
            raise QnnRunnerError(f"{self.folder} does not say how long its sliding window is. Pass --model MODEL.")
        return self.settings.sliding_window if group == SLIDING else self.settings.window

    @property
    def slides(self) -> bool:
        """This and the next two are released names, for the two groups that they can tell apart."""
        return SLIDING in self.group_names

    def rope_of(self, slides: bool) -> Rope:
        return self.group_rope(SLIDING if slides else GLOBAL)

    def window_of(self, slides: bool) -> int | None:
        return self.group_window(SLIDING if slides else GLOBAL)

    def text_file(self, name: str) -> Path | None:
        return next((folder / name for folder in self.text_folders if (folder / name).exists()), None)

    @property
    def input_folders(self) -> list[Path]:
        """All that a job on it reads, and so never writes to."""
        sources = {graph.source.path.parent for graph in self.graphs if graph.source}
        refs = [self.model, self.model.adapter] if self.model else []
        models = [Path(ref.name) for ref in refs if ref and Path(ref.name).is_absolute()]
        return [*dict.fromkeys((self.folder, *self.text_folders)), *sources, *models]

    def checkpoint(self) -> Checkpoint:
        if self.model is None:
            raise QnnRunnerError(f"{self.folder} does not say which model it came from. Pass --model MODEL.")
        if Path(self.model.name).is_absolute() and not Path(self.model.name).exists():
            raise QnnRunnerError(f"The model's folder, {self.model.name}, is gone. Pass --model MODEL.")
        return find_checkpoint(self.model)
