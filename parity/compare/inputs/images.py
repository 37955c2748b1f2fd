"""Did an image's rows go where its placeholders were, and its deepstack rows with them?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.images import Images, is_image
from context_bins.contract.tables import are_the_same_rows
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from parity.compare.inputs.mismatch import Mismatch
from parity.history.fed import fed_ids, fed_rows
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from qnn_runner.feeds import Step
from qnn_runner.trace import Trace

_NO_ENCODER_OUTPUTS = (
    "Dump the encoder's outputs too, as step_0000/shard_0/out/<tensor>.raw, and keep its graph beside the shards."
)


@dataclass(frozen=True)
class Misplaced:
    token: int
    kind: str  # "placeholder", "order", "cut" or "empty frame"
    problem: str


def refuse_unknown_images(bundle: Bundle, trace: Trace) -> None:
    """Rows that are no token's, and as many as the encoder gives, are no fault of the host's."""
    if bundle.encoder is None or bundle.images:
        return
    unknown = 0
    for call in (call for call in trace if call.graph.entry_lookup):
        ids, rows = fed_ids(call), fed_rows(call, call.graph.entry)
        unknown += 0 if ids is None or rows is None else len(np.unique(rows[ids == UNKNOWN], axis=0))
    if unknown >= bundle.encoder.width:
        raise QnnRunnerError(f"The prompt has rows that are no token's, as an image's would be. {_NO_ENCODER_OUTPUTS}")


def misplaced_rows(view: ShardView) -> Iterator[Misplaced]:
    images, conversation = view.graph.images, view.conversation
    if images is None:
        return
    ids, parents, marks = conversation.ids, conversation.lineage.parents, images.marks
    earlier_rows = np.zeros(len(ids) + 1, int)  # of the same image, up to each token. The last is for no token
    for token, parent in enumerate(parents.tolist()):
        before, row = ids[parent] if parent >= 0 else UNKNOWN, earlier_rows[parent] % images.size
        is_decoded = conversation.step_of(token).pipeline.width == 1 and token >= conversation.prompt_length
        earlier_rows[token] = row + 1 if is_image(ids[token]) or (row and ids[token] == UNKNOWN) else 0
        if ids[token] == marks.placeholder and not is_decoded:
            yield Misplaced(token, "placeholder", f"holds the placeholder's own embedding for token {token}")
        elif is_image(ids[token]) and not _is_row(view, images, ids[token], row) and token < conversation.unbroken:
            fed = (ids[token] - images.ids[0, 0]) % images.size
            yield Misplaced(token, "order", f"holds the image's row {fed} for token {token}, where row {row} belongs")
        elif row and not earlier_rows[token] and ids[token] != marks.placeholder:
            yield Misplaced(token, "cut", f"has text for token {token}, after {row} of the image's {images.size} rows")
        elif (before, ids[token]) == (*marks.before[-1:], *marks.after[:1]):
            yield Misplaced(token, "empty frame", f"has no rows between the image's two marks, before token {token}")


def _is_row(view: ShardView, images: Images, token_id: int, row: int) -> bool:
    """Of any of the images. Two rows may be too alike to be told apart."""
    fed = images.rows[[token_id - images.ids[0, 0]]]
    return bool(are_the_same_rows(fed, images.rows[row :: images.size], view.graph.entry).any())


def check_image_rows(view: ShardView) -> Iterator[Mismatch]:
    """The first wrong token of each step."""
    by_step = {view.conversation.step_of(each.token): each for each in reversed([*misplaced_rows(view)])}
    for step, misplaced in reversed(by_step.items()):
        if (step.index, view.graph.shard) in view.conversation.calls:
            yield Mismatch("image", view, step, view.graph.entry.name, misplaced.problem)


def check_deepstack(view: ShardView, step: Step) -> Iterator[Mismatch]:
    call, ids = view.call(step), view.conversation.ids[step.tokens]
    graph, flags = call.graph, fed_flags(view, step)[step.rows]
    if graph.images is None and flags.any() and graph.image_flags:
        raise QnnRunnerError(
            f"In step {step.index}, `{graph.image_flags.name}` marks rows as an image's. {_NO_ENCODER_OUTPUTS} With "
            "text alone, fill that tensor with zeros."
        )
    is_known = ids != UNKNOWN
    if graph.image_flags and (wrong := (flags != is_image(ids)) & is_known).any():
        row = int(wrong.argmax())
        problem = f"{'marks' if flags[row] else 'does not mark'} token {step.start + row} as an image's"
        yield Mismatch("deepstack", view, step, graph.image_flags.name, problem)
        return
    for layer, spec in graph.deepstack.items():
        if spec.name in call.inputs:
            fed = fed_deepstack(view, step, spec)
            right = graph.images.added(layer, ids) if graph.images else np.zeros_like(fed)
            if (wrong := ~are_the_same_rows(fed, right, spec) & is_known).any():
                problem = f"adds the wrong row to token {step.start + int(wrong.argmax())}"
                yield Mismatch("deepstack", view, step, spec.name, problem, layer)
                return


def fed_flags(view: ShardView, step: Step) -> Array:
    """[width]. Where the trace lacks them, the right ones."""
    call = view.call(step)
    spec = call.graph.image_flags
    if spec and spec.name in call.inputs:
        return np.asarray(spec.decode(call.inputs[spec.name]).ravel() > 1 / 2)
    return step.padded(is_image(view.conversation.ids[step.tokens]))


def fed_deepstack(view: ShardView, step: Step, spec: TensorSpec) -> Array:
    """What the graph adds to each of the step's tokens."""
    call = view.call(step)
    rows = spec.decode(call.inputs[spec.name]).reshape(-1, spec.shape[-1])
    if call.graph.image_flags:
        flags = fed_flags(view, step)
        rows = np.where(flags[:, None], rows[(np.cumsum(flags) - 1).clip(0, len(rows) - 1)], 0)
    return np.asarray(rows[step.rows])
