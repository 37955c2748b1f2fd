"""What a diagnosis may ask of a graph's source. Tensors go by their names in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.editing.stored import Weight as Weight
from context_bins.graph_files.qdq import Quantizer as Quantizer

InnerValues = Callable[[Mapping[str, Array]], dict[str, Array]]  # of a call with those inputs


@dataclass(frozen=True)
class Node:
    label: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Program(ABC):
    """Its changed forms are graphs, which any backend that compiles can run. The files stay as they are."""

    graph: Graph

    @abstractmethod
    def weights(self) -> list[Weight]:
        """As it computes with them, in the order in which it first reads them."""

    @abstractmethod
    def quantizers(self) -> list[Quantizer]:
        """Those of its activations."""

    @abstractmethod
    def activations(self) -> set[str]:
        """Its inputs, and the tensors that depend on them."""

    @abstractmethod
    def nodes_behind(self, tensors: Collection[str], given: Collection[str]) -> list[Node]:
        """Those that compute these tensors from the given ones, in execution order."""

    @abstractmethod
    def dequantized_names(self) -> Mapping[str, str]:
        """For each tensor that is quantized, the one that holds its rounded values."""

    @abstractmethod
    def inner_values(self, widest: int, only: Container[str] | None = None) -> InnerValues:
        """On the host, node by node: the float tensors of up to `widest` channels a row, in execution order."""

    @abstractmethod
    def values(self, tensors: Sequence[str], calls: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        """On the host, for each call. A call may give inner tensors in place of the inputs."""

    @abstractmethod
    def exposing(self, inner: Sequence[TensorSpec]) -> Graph:
        """With these as further outputs."""

    @abstractmethod
    def cut_to(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Graph:
        """Only what lies between them."""

    @abstractmethod
    def with_float_activations(self, clipped: Collection[Quantizer] = ()) -> Graph:
        """Weights and edges stay quantized. `clipped` keep their limits."""

    @abstractmethod
    def with_floats_for(self, tensors: Collection[str]) -> Graph:
        """These activations, which may be its entry or exit, are not quantized."""

    @abstractmethod
    def with_fused_norms(self) -> Graph:
        """Each norm that is written as arithmetic becomes one operation."""

    @abstractmethod
    def with_softplus_written_out(self) -> Graph: ...

    @abstractmethod
    def has_arithmetic_norms(self) -> bool: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Whole, with its weights."""
