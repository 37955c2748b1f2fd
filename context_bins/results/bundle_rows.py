"""The rows that a job on a bundle starts with."""

from collections.abc import Iterable, Iterator

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_CONFIG, GenieConfig, find_genie_configs
from context_bins.contract.graphs import Graph
from context_bins.results.table import GraphId, Row, Subject
from context_bins.system.words import some_of

OWN_CONFIG = Subject("config", "that the bundle was made from")
ENCODER = Subject("output", "of the image encoder")
UNOPENED_BINARIES = Subject("file", "of binaries that nothing describes")


def bundle_rows(bundle: Bundle, build: str = "") -> Iterator[Row]:
    """Each graph, unchecked. Those that --chunk and --context did not choose are left out, as are unread files."""
    yield from (Row(Subject("graph", graph=GraphId.of(graph, build))) for graph in bundle.graphs)
    yield from graphs_left_out((graph for pipeline in bundle.unchosen for graph in pipeline.graphs), build)
    if bundle.encoder:
        yield Row.left_out(ENCODER, "not the image encoder")
    if bundle.unopened_binaries:
        names = some_of([path.name for path in bundle.unopened_binaries])
        yield Row.left_out(UNOPENED_BINARIES, f"not the binaries {names}")
    configs = find_genie_configs(bundle.folder)
    yield from (Row.left_out(genie_subject(each), f"not {each.path.name}") for each in (*configs.own, *configs.foreign))


def genie_subject(genie: GenieConfig) -> Subject:
    return Subject("config", "for Genie" if genie.path.name == GENIE_CONFIG else f"for Genie, {genie.path.name}")


def graphs_left_out(graphs: Iterable[Graph], build: str = "") -> list[Row]:
    """That holds for those of them which no check reaches."""
    return [Row.left_out(Subject("graph", graph=GraphId.of(graph, build))) for graph in graphs]


def binaries_left_out(bundle: Bundle, runs_binaries: bool) -> list[Row]:
    """Where the backend runs their ONNX source in their place."""
    if runs_binaries or not any(graph.binary for graph in bundle.graphs):
        return []
    return [Row.left_out(Subject("file", "of binaries"), "the ONNX source and not the binaries")]
