"""Repairing what was found, to measure how much that recovers. A repair proves no cause."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Edit, Graph, Pipeline
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import edited, load_model
from context_bins.model.settings import model_settings
from context_bins.system.progress import log
from parity.diagnosis.search import Fault
from parity.drive.texts import generation
from parity.drive.tokens import Driven
from parity.history.shard_view import fed_past, view_shards
from parity.history.timeline import conversations, open_columns
from parity.measure import decibels, relative_error, score_logits
from parity.reference.forward import HARD, Batch, FreeRun, Tap, as_fed
from parity.reference.model import Reference
from parity.report.data import Outcome, Repair
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.backends.wrapper import BackendWrapper
from qnn_runner.chat import stop_ids
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import Recorder, TracedCall


class WithPyTorch(BackendWrapper):
    """A backend on which PyTorch stands in for some shards."""

    def __init__(self, backend: Backend, reference: Reference, shards: Collection[int]) -> None:
        super().__init__(backend)
        self._reference, self._shards = reference, shards

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if call.graph.shard not in self._shards:
                super().run([call])
                continue
            inputs = {spec.name: self.read(Slice(call.buffers[spec.name])) for spec in call.graph.inputs}
            for spec, values in self._outputs(TracedCall(call.step, call.graph, inputs, {})):
                self.write(Slice(call.buffers[spec.name]), spec.encode(values).reshape(spec.shape))

    def _outputs(self, call: TracedCall) -> Iterator[tuple[TensorSpec, Array]]:
        graph, rows = call.graph, range(call.graph.width)

        def fed(spec: TensorSpec | None) -> Array:
            return spec.decode(call.inputs[spec.name]).reshape(graph.width, -1) if spec else np.zeros((graph.width, 1))

        tables = (
            (fed(graph.cos), fed(graph.sin)) if graph.cos else self._reference.rotary.tables(fed(graph.positions)[:, 0])
        )
        entry, mask = (
            fed(graph.entry)[:, 0] if graph.embeds else fed(graph.entry),
            np.where(open_columns(fed(graph.mask)), np.float32(0), HARD),
        )
        taps = as_fed(
            self._reference,
            [Batch(graph, rows, rows, entry, *tables, lambda: mask, lambda layer: fed_past(call, layer=layer))],
        )
        yield graph.exit, taps[Tap(graph.layers.stop, "exit")][-graph.exit_rows :]
        for port in graph.cache:
            yield port.new, port.from_rows(taps[Tap(port.layer, port.kind)][:, port.heads].swapaxes(0, 1))


def repair_run(
    bundle: Bundle,
    backend: Backend,
    reference: Reference,
    faults: Sequence[Fault],
    drive: Callable[[Bundle, Backend], Driven],
    before: Outcome,
) -> list[Repair]:
    """Repair the faults one after another, and run again after each."""
    repairs, shards = [], set[int]()
    for number, fault in enumerate(faults):
        edit = fault.explanation.edit if fault.explanation else None
        if edit and all(graph.source for graph in bundle.graphs) and _changes(edit, fault.graphs[0]):
            bundle, action = (
                _with_edit(bundle, edit),
                f"The fix was applied to the ONNX graphs, which ran on {backend.name} again.",
            )
        elif guilty := _guilty(fault):
            shards |= guilty
            action = f"PyTorch stood in for shard {', '.join(map(str, sorted(guilty)))}."
        else:
            model = model_settings(reference.checkpoint.folder)
            bundle = replace(bundle, settings=replace(bundle.settings, rope=model.rope, window=model.window))
            action = f"The shards ran on {backend.name} again, with the model's own RoPE and window."
        log.debug("Running again with finding %d repaired", number + 1)
        try:
            after = _rerun(bundle, WithPyTorch(backend, reference, shards), reference, drive)
        except QnnRunnerError as error:
            log.info("Finding %d could not be repaired: %s", number + 1, error)
            break
        repairs.append(Repair([number], action, before, after))
        before = after
    return repairs


def _guilty(fault: Fault) -> set[int]:
    """No shard, where our own host loop fed something wrong because the bundle's settings told it to."""
    placed = {fault.finding.shard} if fault.finding.shard and fault.finding.origin != "host" else set()
    return placed | {graph.shard for graph in fault.graphs}


def _changes(edit: Edit, graph: Graph) -> bool:
    before, after = (load_model(each.source).graph.node if each.source else [] for each in (graph, edited(graph, edit)))
    return len(before) != len(after)


def _with_edit(bundle: Bundle, edit: Edit) -> Bundle:
    def cured(graph: Graph) -> Graph:
        return edited(graph, edit)

    return replace(bundle, pipelines=tuple(Pipeline(tuple(map(cured, each.graphs))) for each in bundle.pipelines))


def _rerun(
    bundle: Bundle, backend: Backend, reference: Reference, drive: Callable[[Bundle, Backend], Driven]
) -> Outcome:
    recorder, tokenizer = Recorder(backend), load_tokenizer(bundle)
    reference.make_room()
    ids = drive(bundle, recorder).ids
    recorder.release()
    last = view_shards(conversations(bundle, recorder.trace, {})[0], reference.rotary)[-1]
    expected = FreeRun(reference).through(bundle.pipelines[0].graphs, last.conversation.ids.tolist())[last.exit_known]
    logits = last.exit[last.exit_known]
    error = decibels(relative_error(logits, expected).max())
    return Outcome(error, score_logits(expected, logits).kl, generation(ids, tokenizer, stop_ids(bundle, tokenizer)))
