"""A host of which only the logits show. A cause supposes mistakes, and a contest then tests them all together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from context_bins.contract.graphs import Graph, input_roles
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from parity.causes.explanation import Explanation, FreeValue
from parity.causes.proof import Lead
from parity.compare.logits.hosts import (
    USUAL,
    FaultyHost,
    HostConventions,
    Mistake,
    in_shard,
    on_the_codes,
    when_decoding,
)
from qnn_runner.feeds import Step

if TYPE_CHECKING:  # `diff` loads causes that also explain logits, and no PyTorch
    from parity.history.reading import ConversationView
    from parity.reference.model import Reference

_UNTESTED = Lead("It has not been tested.")


@dataclass(frozen=True, eq=False)
class UnseenHost:
    reference: Reference
    sequence: ConversationView

    @property
    def steps(self) -> list[Step]:
        return self.sequence.conversation.steps

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.steps[-1].pipeline.graphs

    @property
    def rope(self) -> Rope:
        """The model's settings, to be varied."""
        return model_settings(self.reference.checkpoint.folder).rope or Rope()

    def shows(self, role: str) -> bool:
        """Whether that input is in the dump for every step. If so, it has been found right."""
        return all(self._shows_in(step, role) for step in self.steps)

    def _shows_in(self, step: Step, role: str) -> bool:
        calls = self.sequence.conversation.calls_of(step)
        return any(
            name == role and spec.name in call.inputs for call in calls for name, spec in input_roles(call.graph)
        )

    def of_the_cache(
        self,
        mistake: Mistake,
        message: str,
        fix: str,
        conventions: Iterable[HostConventions] = (USUAL,),
        **fields: Any,
    ) -> Iterator[Explanation]:
        """The mistake in every shard or in one, throughout or only once decoding has begun."""
        for where in self.cache_scopes:
            for each in conventions:
                yield where.supposing(mistake, message, fix, each, **fields)

    def of_copying(self, mistake: Mistake, message: str, fix: str, **fields: Any) -> Iterator[Explanation]:
        """A mistake that puts rows into another tensor, or none at all: made with their values, or with their bytes."""
        yield from self.of_the_cache(mistake, message, fix, **fields)
        if self.has_a_quantized_cache:
            yield from self.of_the_cache(on_the_codes(mistake), message, fix, **fields)

    @property
    def has_a_quantized_cache(self) -> bool:
        return any(port.new.encoding for graph in self.graphs for port in graph.cache)

    @property
    def cache_scopes(self) -> list[CacheScope]:
        if self.shows("key") and self.sequence.views[-1].cache_known.all():
            return []
        prompt_has_a_past = any(step.start and step.pipeline.width > 1 for step in self.steps)
        layered = [graph.shard for graph in self.graphs if graph.cache]
        shards = (None, *layered) if len(layered) > 1 else (None,)
        timings = (False, True) if prompt_has_a_past else (False,)
        return [CacheScope(shard, layered[0], only_decoding) for shard in shards for only_decoding in timings]


@dataclass(frozen=True)
class CacheScope:
    shard: int | None  # None for every shard
    first_shard: int  # that has a cache
    only_decoding: bool

    def supposing(
        self, mistake: Mistake, message: str, fix: str, conventions: HostConventions = USUAL, **fields: Any
    ) -> Explanation:
        timed = when_decoding(mistake) if self.only_decoding else mistake
        host = FaultyHost(in_shard(self.shard, timed), conventions)
        where = f" of shard {self.shard}" if self.shard else ""
        return supposing(host, f"In the cache{where}, {message}.", fix, self.shard or self.first_shard, **fields)


def supposing(host: FaultyHost, message: str, fix: str, shard: int = 1, **fields: Any) -> Explanation:
    """`fields` are the explanation's."""
    return Explanation(message, fix, _UNTESTED, shard=shard, host=host, **fields)


def suppose(
    mistake: Mistake, message: str, fix: str, conventions: Iterable[HostConventions] = (USUAL,), **fields: Any
) -> Iterator[Explanation]:
    """Behind a host with each of those habits."""
    return (supposing(FaultyHost(mistake, each), message, fix, **fields) for each in conventions)


def suppose_values(explanation_at: Callable[[float], Explanation], values: Iterable[float]) -> Iterator[Explanation]:
    """A mistake with a positive number in it. The best of these values is where its fit starts."""
    return (replace(explanation_at(value), free_value=FreeValue(value, explanation_at)) for value in values)
