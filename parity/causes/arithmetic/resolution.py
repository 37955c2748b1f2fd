"""Too few bits."""

from collections.abc import Iterator
from typing import Any

from context_bins.bundles.makers import Maker
from context_bins.system.words import counted
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.loss import Loss
from parity.locate.clipping import as_users_know_it
from parity.report.data import KEEP_8BIT

# By the tool that quantized the graphs, and what loses most.
_ADVICE: dict[tuple[Maker, str], str] = {
    ("qnn-runner", "4-bit weights"): "Use --precision w8a16.",
    ("genai", "4-bit weights"): "Build it with `--extra_options algo_config=k_quant_mixed`, or with `-p int8`.",
    ("genai", "head"): "Build it with `--extra_options algo_config=k_quant_last`, which gives the head 8 bits.",
    ("olive", "4-bit weights"): "Run Olive's QuaRot and Gptq passes before ModelBuilder, or use 8 bits.",
    ("aimet", "4-bit weights"): "Apply SeqMSE or AdaScale before computing the encodings, or use `param_type=int8`.",
    ("onnxruntime", "4-bit weights"): "Take the fp16 variant, or run MatMulNBitsQuantizer with `bits=8`.",
    ("onnxruntime", "weights"): "Take the fp16 variant, or run `quantize_dynamic` with `per_channel=True`.",
    ("onnxruntime", "activations"): (
        "`quantize_dynamic` gives each matrix's input one 8-bit range. Take a variant that leaves them in float: fp16, "
        "or MatMulNBitsQuantizer's with `bits=8`."
    ),
}
_FOR_COARSE_STEPS: dict[Maker, str] = {
    "qnn-runner": "Export it with --recipe auto, which rotates the model and leaves such tensors in fp16.",
    "aimet": "Give the residual stream's quantizers float16, or apply SpinQuant's R1 before computing the encodings.",
    "olive": "Run Olive's QuaRot pass before ModelBuilder.",
    "unknown": "Leave the residual stream in fp16, or rotate the model (SpinQuant's R1) before quantizing it.",
}


def _advice(maker: Maker, costliest: str) -> str:
    return _ADVICE.get((maker, costliest), f"Quantize it again, with more bits or narrower ranges for the {costliest}.")


@explains(Loss, "resolution", "quantization")
def too_coarse(loss: Loss) -> Iterator[Explanation]:
    """Coarse steps come first, since more bits for the weights cannot make up for them."""
    yield from [*_coarse_steps(loss)] or _too_few_bits(loss)


def _coarse_steps(loss: Loss) -> Iterator[Explanation]:
    if not loss.coarse.tensors:
        return
    worst, simulation = loss.coarse.tensors[0], loss.simulation
    count = counted(sum(each.graph.width == worst.graph.width for each in loss.coarse.tensors), "such tensor")
    if loss.coarse.has_source:
        before, after = loss.coarse.kl_with_and_without()
        evidence = f"With the {count} in float, the graphs' KL on the host falls from {before:.3g} to {after:.3g}."
    else:
        before, after = simulation.whole_kl, simulation.kl(float_class="activations")
        evidence = f"With float activations, a simulation's KL falls from {before:.3g} to {after:.3g}."
    proof = prove(
        evidence,
        mistake_fits=before - after > policy.SIMULATED_KL_SHARE * max(before, loss.kl),
        healthy_fits=loss.kl <= policy.FLOAT32_KL,
    )
    if proof:
        tensor = as_users_know_it(worst.tensor)
        yield Explanation(
            f"`{tensor}` has a step of {worst.step:.3g}, so as to reach {worst.peak:.4g}, and its usual values are "
            f"about {worst.typical:.3g}. Such steps cost a KL of {before - after:.3g}.",
            _FOR_COARSE_STEPS.get(loss.maker, _FOR_COARSE_STEPS["unknown"]),
            proof,
            {"kl": loss.kl, "step": worst.step, "typical": worst.typical, "kl_before": before, "kl_after": after},
            shard=worst.graph.shard,
            tensor=tensor,
        )


def _too_few_bits(loss: Loss) -> Iterator[Explanation]:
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
    weights_can_grow = costliest == "weights" and (loss.precision.weight_bits or 8) < 8
    fix = _advice(loss.maker, "4-bit weights" if weights_can_grow else costliest)
    kept = simulation.worth_eight_bits() if weights_can_grow else []
    # Tuned matrices make up for each other's errors, so giving some of them more bits can do harm.
    if kept and (after := simulation.kl(kept=dict.fromkeys(kept, 8))) < simulation.whole_kl:
        values |= {"keep_8bit": kept, "simulated_kl": simulation.whole_kl, "simulated_kl_after": after}
        fix += (
            f" With only the {counted(len(kept), 'module')} in the report's {KEEP_8BIT} at 8 bits, at most a quarter "
            f"of the weights, the simulated KL falls from {simulation.whole_kl:.3g} to {after:.3g}."
        )
        fix += f" Give that list as --keep-8bit @{KEEP_8BIT}." if loss.maker == "qnn-runner" else ""
    yield Explanation(f"Most of it comes from too few bits for the {costliest}.", fix, proof, values)
