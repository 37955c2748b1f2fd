"""The second question: are a shard's outputs what the reference's layers give for those same inputs?"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.basis.rebased import Basis, basis_of, floats_for
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.tolerance import InputTolerance
from parity.compare.outputs.errors import Errors, TapError, Tolerances, beyond, edges, tap_error, within_floors
from parity.compare.rows import OutputErrors
from parity.history.fed import has_past, tap_specs
from parity.measure import relative_error, scale_of, take
from parity.reference.batch import Batch, Precision, Tap, Taps, own_floats
from parity.reference.forward import as_fed
from parity.reference.model import Patch, Reference
from parity.reference.noise import CacheSteps, disturbed_entry, quantized_cache, requantized_rows, rounding, unseen_past
from parity.reference.result_cache import remembered
from qnn_runner.feeds import Step


class LocalCheck:
    """Some batches of one shard against the reference. `base` are mistakes already found, which it makes too.

    Noise is sampled only as far as it is needed, and kept. Nothing else about a check ever changes.
    """

    def __init__(
        self,
        reference: Reference,
        batching: Batching,
        batches: Sequence[Batch],
        precision: Precision,
        base: Sequence[Patch] = (),
    ) -> None:
        self.reference, self.batching, self.batches = reference, batching, batches
        self.view, self.precision, self.base = batching.view, precision, tuple(base)
        self.tokens = np.array([token for batch in batches for token in batch.tokens])
        self.expected = self._expect()
        self._noise = {tap: np.zeros(len(self.tokens)) for tap in self.expected}  # each token's largest so far
        self._samples = 0
        self._all_samples = policy.RECURRENT_NOISE_SAMPLES if self.view.graph.states else policy.NOISE_SAMPLES

    def of(self, batches: Sequence[Batch]) -> "LocalCheck":
        """The same question for other batches of the shard."""
        return LocalCheck(self.reference, self.batching, batches, self.precision, self.base)

    def of_graph(self, graph: Graph) -> "LocalCheck":
        return self.of([batch for batch in self.batches if batch.graph is graph])

    def of_step(self, step: Step) -> "LocalCheck":
        """That call alone, fed as it is here: without its pad rows and empty slots, unless they may count."""
        own = [batch for batch in self.batches if batch.tokens == step.tokens]
        return self if own == list(self.batches) else self.of(own or [self.batching.merged([step])])

    def granting(self, mistake: Patch) -> "LocalCheck":
        return LocalCheck(self.reference, self.batching, self.batches, self.precision, [*self.base, mistake])

    def on_host(self) -> "LocalCheck":
        """The same question at the precision of ONNX Runtime on the CPU."""
        precision = Precision(floats_for(self.reference, own_floats(self.view.graph)))
        if precision == self.precision:
            return self
        return LocalCheck(self.reference, self.batching, self.batches, precision, self.base)

    def trial(self, mistake: Patch, until: int | None = None) -> Taps:
        """What the reference gives with that mistake, up to a layer. No noise is sampled, so this is quick."""
        return as_fed(self.reference, self.batches, [*self.base, mistake], until)

    @property
    def basis(self) -> Basis:
        return basis_of(self.reference)

    @property
    def graphs(self) -> list[Graph]:
        return list(dict.fromkeys(batch.graph for batch in self.batches))

    def rows_of(self, graph: Graph) -> Array:
        return np.array([batch.graph is graph for batch in self.batches for _ in batch.tokens])

    def step_at(self, row: int) -> Step:
        return self.view.conversation.step_of(self.tokens[row])

    @property
    def first_layer(self) -> int:
        return self.view.graph.layers.start

    @property
    def in_pytorch(self) -> "LocalCheck":
        """The check whose expected values are PyTorch's."""
        return self

    @cached_property
    def errors(self) -> Errors:
        return self.settled()

    @cached_property
    def tolerances(self) -> Tolerances:
        """These decide. A fault would have met every sample of the noise, so those not yet taken are allowed for."""
        errors = self.errors
        return self._tolerances(errors, self._unsampled_margin if self._samples < self._all_samples else 1)

    def sharpest_tolerances(self) -> Tolerances:
        while self._samples < self._all_samples:
            self._sample_noise()
        return self._tolerances(self.compare(self.expected), margin=1)

    def _tolerances(self, errors: Errors, margin: float) -> Tolerances:
        return {tap: policy.FACTOR * margin * error.floor for tap, error in errors.items()}

    @property
    def _unsampled_margin(self) -> float:
        return policy.UNSAMPLED_MARGIN

    @property
    def wrong_tokens(self) -> Array:
        return np.asarray(self.tokens[beyond(self.errors, self.tolerances)])

    @property
    def outputs(self) -> list[OutputErrors]:
        return [
            OutputErrors(self.view, tap, self.tokens, error.known, error.error, self.tolerances[tap])
            for tap, error in self.errors.items()
        ]

    @property
    def passes(self) -> bool:
        """By its noise floors alone. They are sharper than its tolerances, and the search for a cause goes by them."""
        return within_floors(self.errors)

    @property
    def failing_rows(self) -> Array:
        return np.flatnonzero(np.any([error.fails for error in self.errors.values()], axis=0))

    @property
    def first_failure(self) -> tuple[Step, Tap]:
        """The earliest failing step, and the first output that fails in any step: a weak fault shows on and off."""
        return self.step_at(self.failing_rows[0]), list(self.errors)[self.progress]

    @property
    def progress(self) -> int:
        """How many outputs are right before the first wrong one."""
        failing = (index for index, error in enumerate(self.errors.values()) if error.fails.any())
        return next(failing, len(self.errors))

    def settled(self, observed: Taps | None = None) -> Errors:
        """The errors, with more samples of the noise taken for as long as they fail."""
        errors = self.compare(self.expected, observed)
        while not within_floors(errors) and self._samples < self._all_samples:
            self._sample_noise()
            errors = self.compare(self.expected, observed)
        return errors

    def compare(self, expected: Taps, observed: Taps | None = None) -> Errors:
        """The trace's outputs, or other `observed` ones, against the reference's or a trial's."""
        if not self._samples:
            self._sample_noise()
        return {tap: self._tap_error(tap, rows, observed) for tap, rows in expected.items()}

    def noise_patches(self, seed: int = 0) -> list[Patch]:
        patches = [*self.base]
        if self.precision.weight_bits or self.precision.input_block:
            patches.append(quantized_cache(self._cache_steps))
        if self._entry_slack:
            first_stage = self.reference.stages_of(self.view.graph)[0]
            patches.append(disturbed_entry(first_stage, self._entry_slack, seed))
        if self._steps_of_rows:
            patches.append(requantized_rows(self._steps_of_rows, seed))
        if not self._past_was_seen:
            patches.append(unseen_past(self._cache_steps))
        return [*patches, rounding(self.precision, seed)]

    @cached_property
    def _cache_steps(self) -> CacheSteps:
        graph = self.batches[-1].graph
        return cache_steps(self.reference, self.batching.tolerances[graph], graph)

    @cached_property
    def _steps_of_rows(self) -> dict[str, float]:
        """By stage. The reference has such rows as the table or the encoder has them, and not as they were fed."""
        graph, reference = self.batches[-1].graph, self.reference
        fed = {reference.layers[layer]: spec for layer, spec in graph.deepstack.items() if graph.images}
        table = graph.entry_lookup and graph.entry_lookup.table
        if table and (graph.images or table.spec.storage != graph.entry.storage):
            fed[reference.embedding] = graph.entry
        return {stage: spec.encoding.scale for stage, spec in fed.items() if spec.encoding}

    @property
    def _entry_slack(self) -> float:
        """What a fitted map gets wrong of the shard's input grows on its way through the layers."""
        graph = self.view.graph
        return 0.0 if graph.embeds else self._slack(Tap(graph.layers.start, "exit"))

    @cached_property
    def _past_was_seen(self) -> bool:
        return all(has_past(call) for _, call in self.view.calls())

    def _expect(self) -> Taps:
        return self._remembered((), lambda: as_fed(self.reference, self.batches, self.base))

    def _noise_sample(self, seed: int) -> Taps:
        """Each token's error from rounding alone, or 0 where it is not sampled."""
        batches = self.batches if seed else self._least_steady()
        rows = np.array([batch in batches for batch in self.batches for _ in batch.tokens])

        def measure() -> Taps:
            return self._largest_errors(as_fed(self.reference, batches, self.noise_patches(seed)), rows)

        described: tuple[object, ...] = (
            self.precision,
            seed,
            self._past_was_seen,
            self._entry_slack,
            self._steps_of_rows,
            rows,
        )
        described += tuple(self._cache_steps.values())
        return self._remembered(described, measure)

    def _least_steady(self) -> Sequence[Batch]:
        """The batches with the largest errors, which is where rounding does most. They are enough to pass on."""
        if len(self.tokens) <= policy.FIRST_SAMPLE_TOKENS:
            return self.batches
        errors = [self._tap_error(tap, rows, None).error.max(axis=1) for tap, rows in self.expected.items()]
        starts = np.cumsum([0, *(len(batch.tokens) for batch in self.batches[:-1])])
        by_batch = np.maximum.reduceat(np.max(errors, axis=0), starts)
        return [self.batches[index] for index in sorted(np.argsort(by_batch)[-policy.FIRST_SAMPLE_BATCHES :])]

    def _largest_errors(self, noisy: Taps, rows: Array) -> Taps:
        errors = Taps()
        for tap, values in noisy.items():
            expected = self.expected[tap]
            by_head = relative_error(values, take(expected, np.flatnonzero(rows)), scale_of(expected)[rows])
            errors[tap] = np.zeros(len(rows))
            errors[tap][rows] = by_head.max(axis=1)
        return errors

    def _remembered(self, described: Sequence[object], compute: Callable[[], Taps]) -> Taps:
        """Nothing describes the mistakes in `base`, so results with them are not kept."""
        return compute() if self.base else remembered(self.reference, self.batches, described, compute)

    def _sample_noise(self) -> None:
        for tap, error in self._noise_sample(self._samples).items():
            self._noise[tap] = np.maximum(self._noise[tap], error)
        self._samples += 1

    def _tap_error(self, tap: Tap, expected: Array, observed: Taps | None) -> TapError:
        if observed is None:
            values, known = (take(rows, self.tokens) for rows in self.view.tap(tap))
        else:
            values, known = observed[tap], np.asarray(~np.isnan(observed[tap]).all(axis=-1))
        edge = np.concatenate([edges(tap_specs(batch.graph, tap), len(batch.tokens)) for batch in self.batches], axis=1)
        return tap_error(values, known, expected, edge, np.maximum(self._noise_floor(tap), self._slack(tap)))

    def _noise_floor(self, tap: Tap) -> Array:
        """[tokens, 1]. As a rule the worst token's serves for all.

        But the norm after a scan blows up a sum that happens to be near zero, and such a token would blunt the rest.
        """
        noise = self._noise[tap]
        shared = max(noise.max(), policy.LEAST_FLOOR)
        if self.view.graph.states and noise.any():
            shared = max(min(shared, policy.USUAL_NOISE_SPREAD * np.median(noise[noise > 0])), policy.LEAST_FLOOR)
        return np.asarray(np.maximum(noise, shared)[:, None])

    def _slack(self, tap: Tap) -> float:
        """In float, a fit that leaves more than fp16's noise has met a fault."""
        return self.basis.slack(self.view.graph, tap) if self.precision.weight_bits else 0.0


def cache_steps(reference: Reference, tolerance: InputTolerance, graph: Graph) -> CacheSteps:
    return {reference.layers[layer]: tolerance.step[index, :, :, 0, 0] for index, layer in enumerate(graph.layers)}
