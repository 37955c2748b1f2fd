"""Logits that are far from PyTorch's, although nothing is broken."""

from dataclasses import dataclass

from context_bins.bundles.makers import Maker
from parity import policy
from parity.locate.coarse_steps import CoarseSteps
from parity.locate.loss_ranking import Simulation
from parity.reference.batch import Precision


@dataclass(frozen=True, eq=False)
class Loss:
    kl: float  # as measured
    precision: Precision
    is_too_large_for_it: bool  # that precision cannot give such a KL
    every_shard_is_cleared: bool
    maker: Maker
    simulation: Simulation  # of quantized weights. It runs only when it is asked something
    coarse: CoarseSteps

    @property
    def is_simulated(self) -> bool:
        """Whether rounding alone gives it, in PyTorch."""
        return bool(self.precision.weight_bits) and self.simulation.whole_kl > policy.SIMULATED_KL_SHARE * self.kl

    @property
    def evidence(self) -> str:
        whole, worst = self.simulation.whole_kl, self.simulation.ranking[0]
        return (
            f"Rounding alone, simulated in PyTorch on {len(self.simulation.ids)} tokens, gives a KL of {whole:.3g}; "
            f"with the {worst.name} in float, {whole - worst.recovered:.3g}."
        )
