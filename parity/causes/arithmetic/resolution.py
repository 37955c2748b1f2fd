"""Too few bits."""

from collections.abc import Iterator
from typing import Any

from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.loss import Loss


@explains(Loss, "resolution", "quantization")
def too_coarse(loss: Loss) -> Iterator[Explanation]:
    simulation = loss.simulation
    proof = prove(
        loss.evidence,
        mistake_fits=loss.is_simulated,
        healthy_fits=loss.kl <= policy.FLOAT32_KL,
    )
    if proof is None:
        return
    costliest = simulation.ranking[0].name
    values: dict[str, Any] = {"kl": loss.kl}
    fix = f"Give the {costliest} more bits or narrower ranges."
    weights_can_grow = costliest == "weights" and (loss.precision.weight_bits or 8) < 8
    if weights_can_grow and (kept := simulation.worth_eight_bits()):
        after = simulation.kl(kept=dict.fromkeys(kept, 8))
        values |= {"keep_8bit": kept, "simulated_kl": simulation.whole_kl, "simulated_kl_after": after}
        fix = (
            f"Use --precision w8a16, or, for a simulated KL of {after:.3g} with at most a quarter of the weights "
            f"at 8 bits: --keep-8bit {' '.join(kept)}"
        )
    yield Explanation(f"Most of it comes from too few bits for the {costliest}.", fix, proof, values)
