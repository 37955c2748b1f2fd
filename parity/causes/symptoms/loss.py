"""Logits that are far from PyTorch's, although nothing is broken."""

from dataclasses import dataclass

from parity.locate.loss_ranking import Simulation


@dataclass(frozen=True, eq=False)
class Loss:
    kl: float  # as measured
    weight_bits: int
    simulation: Simulation

    @property
    def evidence(self) -> str:
        whole, worst = self.simulation.whole_kl, self.simulation.ranking[0]
        return (
            f"Rounding alone, simulated in PyTorch on {len(self.simulation.ids)} tokens, gives a KL of {whole:.3g}; "
            f"with the {worst.name} in float, {whole - worst.recovered:.3g}."
        )
