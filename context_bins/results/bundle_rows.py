"""The rows that a job on a bundle starts with."""

from collections.abc import Iterable, Iterator

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_config
from context_bins.contract.graphs import Graph
from context_bins.results.table import GraphId, Row, Subject
from context_bins.system.words import some_of

GENIE_CONFIG = Subject("config", "for Genie")
OWN_CONFIG = Subject("config", "that the bundle was made from")
UNOPENED_BINARIES = Subject("file", "of binaries that nothing describes")


def bundle_rows(bundle: Bundle, build: str = "") -> Iterator[Row]:
    """Each graph, unchecked. Those that --chunk and --context did not choose are left out, as are unread files."""
    yield from (Row(Subject("graph", graph=GraphId.of(graph, build))) for graph in bundle.graphs)
    yield from graphs_left_out((graph for pipeline in bundle.unchosen for graph in pipeline.graphs), build)
    if bundle.unopened_binaries:
        names = some_of([path.name for path in bundle.unopened_binaries])
        yield Row.left_out(UNOPENED_BINARIES, f"not the binaries {names}")
    if genie := find_genie_config(bundle.folder):
        yield Row.left_out(GENIE_CONFIG, f"not {genie.path.name}")


def graphs_left_out(graphs: Iterable[Graph], build: str = "") -> list[Row]:
    """That holds for those of them which no check reaches."""
    return [Row.left_out(Subject("graph", graph=GraphId.of(graph, build))) for graph in graphs]


def binaries_left_out(bundle: Bundle, runs_binaries: bool) -> list[Row]:
    """Where the backend runs their ONNX source in their place."""
    if runs_binaries or not any(graph.binary for graph in bundle.graphs):
        return []
    return [Row.left_out(Subject("file", "of binaries"), "the ONNX source and not the binaries")]
