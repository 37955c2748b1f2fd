"""What a host does wrong between a picture and the encoder."""

from collections.abc import Iterator

from context_bins.contract.tensors import Array
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.image.symptoms import CHANNEL_ORDERS, PATCH_ORDERS, TURNS, WrongPixels
from parity.causes.registry import explains


@explains(WrongPixels, "pixels-bgr", "host")
def swapped_colours(symptom: WrongPixels) -> Iterator[Explanation]:
    for each in symptom.preparations:
        if each.is_bgr and (proof := symptom.prove(each)):
            fix = "Give the encoder red first. OpenCV reads pictures as BGR, and so do the bytes of an ARGB integer."
            yield Explanation("The picture's red and blue are swapped.", fix, proof)


@explains(WrongPixels, "pixels-normalization", "host")
def other_line(symptom: WrongPixels) -> Iterator[Explanation]:
    processor = symptom.processor
    for each in symptom.preparations:
        if each.line and (proof := symptom.prove(each)):
            mean, deviation = each.line
            lacks_the_division = deviation.max() < policy.UNDIVIDED_DEVIATION
            how = "were not divided by 255" if lacks_the_division else "are normalized wrongly"
            yield Explanation(
                f"The pixels {how}: as values from 0 to 1, they have lost a mean of {_listed(mean)} and been divided "
                f"by {_listed(deviation)}.",
                f"Divide by 255, subtract {_listed(processor.mean)}, and divide by {_listed(processor.deviation)}.",
                proof,
                {"mean": mean.tolist(), "deviation": deviation.tolist()},
            )


def _listed(values: Array) -> str:
    return ", ".join(f"{value:.3g}" for value in (values.round(3) + 0.0).ravel())


@explains(WrongPixels, "pixels-layout", "host")
def channels_last(symptom: WrongPixels) -> Iterator[Explanation]:
    orders = CHANNEL_ORDERS[symptom.processor.layout.takes_patches]
    for each in symptom.preparations:
        if each.order in orders and (proof := symptom.prove(each)):
            fix = "Write the colour as the slowest axis, as `run --record` does."
            yield Explanation(f"The pixels' axes are in another order: {orders[each.order]}.", fix, proof)


@explains(WrongPixels, "patch-order", "host")
def other_patch_order(symptom: WrongPixels) -> Iterator[Explanation]:
    layout = symptom.processor.layout
    orders = PATCH_ORDERS[layout.takes_patches]
    for each in symptom.preparations:
        if each.order in orders and (proof := symptom.prove(each)):
            fix = f"Go through squares of {layout.merge} by {layout.merge} patches row by row, and so within each."
            yield Explanation(f"The patches are in the wrong order: {orders[each.order]}.", fix, proof)


@explains(WrongPixels, "picture-turned", "host")
def turned(symptom: WrongPixels) -> Iterator[Explanation]:
    for each in symptom.preparations:
        if each.turn is not None and (proof := symptom.prove(each)):
            fix = "Apply the file's EXIF orientation, and give the top row first."
            yield Explanation(f"The encoder gets the picture {TURNS[each.turn]}.", fix, proof)
