"""What a host does wrong with the encoder's rows: their place in the prompt, their positions, their deepstack."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.images import FIRST_IMAGE_ID, is_image, pair_axes
from context_bins.contract.tables import are_the_same_rows
from context_bins.contract.tensors import Array
from parity.causes.explanation import Explanation
from parity.causes.image.symptoms import WrongDeepstack, WrongImageRows
from parity.causes.registry import explains
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.inputs.images import fed_deepstack, misplaced_rows
from parity.compare.inputs.mismatch import Mismatch

_AXES_FIX = (
    "Give all of an image's rows one time, and add each one's row and column to it on the other two axes. Each pair "
    "of the tables takes its axis by the config's mrope_section."
)


@explains(WrongImageRows, "image-rows", "host")
def misplaced(symptom: WrongImageRows) -> Iterator[Explanation]:
    """Each row that was fed is known by its values, so this is read off and not guessed."""
    first, ids = next(misplaced_rows(symptom.view)), symptom.view.conversation.ids
    starts_a_call = first.token == symptom.first.step.start
    if not is_image(ids).any():
        mistake = "The image's rows never reach the prompt, which keeps its placeholders."
    elif first.kind == "order" and starts_a_call:
        mistake = f"The call that starts at token {first.token} does not go on from the image row where the last ended."
    elif first.kind == "order":
        mistake = f"The image's rows are out of order from token {first.token} on."
    else:
        mistake = f"The image's rows are not where its placeholders are: they start at token {is_image(ids).argmax()}."
    evidence = "Each fed row is exactly a token's embedding, or one of the encoder's rows."
    if proof := symptom.prove(evidence, ids[symptom.first.step.tokens] >= 0):
        fix = "Put the encoder's row i in place of placeholder i, and keep counting from one chunk to the next."
        yield Explanation(mistake, fix, proof, {"first_token": first.token})


@explains(WrongDeepstack, "deepstack-offset", "host")
def from_another_row(symptom: WrongDeepstack) -> Iterator[Explanation]:
    view, shifts = symptom.view, list[int]()

    def is_shifted(mismatch: Mismatch) -> bool:
        graph, ids = view.call(mismatch.step).graph, view.conversation.ids[mismatch.step.tokens]
        if graph.images is None or mismatch.layer is None or not is_image(ids).any():
            return False
        spec, table = graph.deepstack[mismatch.layer], graph.images.deepstack[mismatch.layer]
        fed, rows = fed_deepstack(view, mismatch.step, spec)[is_image(ids)], ids[is_image(ids)] - FIRST_IMAGE_ID
        # A buffer is read past the image's rows too, where it holds zeros.
        padded = np.concatenate((table, np.zeros((len(table) + graph.width, table.shape[1]), np.float32)))
        fitting = [
            each for each in range(len(table)) if are_the_same_rows(fed, padded[each + rows - rows[0]], spec).all()
        ]
        shifts.extend(each - int(rows[0]) for each in fitting[:1])
        return bool(fitting)

    if proof := symptom.prove_each("The input is exactly the encoder's deepstack from another row on", is_shifted):
        yield Explanation(
            f"The deepstack rows are off by {shifts[0]:+} in the call that starts at token {symptom.first.step.start}.",
            "Feed each call the deepstack rows of its own image rows, from the first of those on.",
            proof,
            {"offset": shifts[0]},
        )


@explains(WrongDeepstack, "deepstack-missing", "host", order=0)
def left_empty(symptom: WrongDeepstack) -> Iterator[Explanation]:
    def adds_nothing(mismatch: Mismatch) -> bool:
        call = symptom.view.call(mismatch.step)
        specs = [spec for spec in call.graph.deepstack.values() if spec.name in call.inputs]
        return bool(specs) and not any(fed_deepstack(symptom.view, mismatch.step, spec).any() for spec in specs)

    if proof := symptom.prove_each("The graph adds nothing to the image's rows", adds_nothing):
        fix = "Feed the encoder's deepstack outputs, and mark the image's rows."
        yield Explanation("The deepstack inputs stay empty, as for text.", fix, proof)


@explains(WrongPositions, "position-axes", "host", order=0)
def other_axes(symptom: WrongPositions) -> Iterator[Explanation]:
    conversation, images = symptom.view.conversation, symptom.view.graph.images
    own = is_image(conversation.ids[symptom.tokens])
    if images is None or images.axes is None or not own.any():
        return
    right = images.positions(conversation.ids, conversation.positions, conversation.lineage.parents)
    sections = np.bincount(images.axes, minlength=3)
    mistakes: dict[str, Array] = {
        "have one axis for three: they are counted like text": conversation.positions[:, None],
        "have one axis for three: every pair gets the time": right[:, :1],
        "have their row and column swapped": right[:, [0, 2, 1]][:, images.axes],
        "give each axis a section of the pairs, and this model interleaves them": right[:, np.sort(images.axes)],
        "interleave the axes, and this model gives each a section": right[
            :, pair_axes(sections, len(images.axes), True)
        ],
    }
    for words, positions in mistakes.items():
        fits = symptom.fits(symptom.model.tables, positions[symptom.tokens] + (symptom.offset or 0))
        if proof := symptom.prove("Tables made that way equal the fed ones, for all the image's rows.", fits[:, own]):
            yield Explanation(f"The image's positions {words}.", _AXES_FIX, proof)
            return


@explains(WrongPositions, "position-after-image", "host", order=0)
def from_the_count(symptom: WrongPositions) -> Iterator[Explanation]:
    conversation, images = symptom.view.conversation, symptom.view.graph.images
    if images is None or images.axes is None:
        return
    tables, offset, counts = symptom.model.tables, symptom.offset or 0, conversation.positions[symptom.tokens]
    right = images.positions(conversation.ids, conversation.positions, conversation.lineage.parents)[symptom.tokens]
    is_wrong = ~symptom.fits(tables, right[:, images.axes] + offset).all(axis=(0, 2))
    if is_image(conversation.ids[symptom.tokens[is_wrong]]).any():
        return
    evidence = f"Each of {is_wrong.sum()} wrong row(s) is exactly that of the number of tokens before it."
    if proof := symptom.prove(evidence, symptom.fits(tables, counts + offset)[:, is_wrong]):
        first = int(is_wrong.argmax())
        yield Explanation(
            f"After the image, positions go on from the count of tokens: token {symptom.tokens[first]} is fed "
            f"position {counts[first]} and should have {right[first, 0]}.",
            "Go on from the largest position so far, in decoding and in later turns too. An image takes as many "
            "positions as its longer side has rows.",
            proof,
            {"offset": int(counts[first] - right[first, 0]), "first_token": int(symptom.tokens[first])},
        )
