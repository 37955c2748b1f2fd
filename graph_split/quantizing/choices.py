"""What the user asked for, and how many bits each tensor gets."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from context_bins.findings import QnnRunnerError
from context_bins.system.words import listed

Recipe = Literal["nearest", "rotated", "smoothed", "gptq", "rotated-gptq", "smoothed-gptq", "auto"]
Shapes = Mapping[str, tuple[int, ...]]  # [inputs, outputs] of each matrix, by its constant's name. The head is last

_STEP_BITS = 32
_LEAST_BLOCK = 16  # that HTP takes


@dataclass(frozen=True)
class Grid:
    """The values that a matrix may take. Each output has a step, or one for each `block` of its inputs."""

    bits: int
    block: int | None = None

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (_STEP_BITS / self.block if self.block else 0)


FP16 = Grid(16)  # HTP takes no integer matrix in a product that reads or writes an fp16 tensor


@dataclass(frozen=True)
class Choices:
    grids: Mapping[str, Grid]
    embedding_bits: int
    cache_bits: int  # 16 is fp16, since HTP would cut 16-bit codes to 8 before it multiplies by them
    in_fp16: frozenset[str] = frozenset()  # activations; all others have 16-bit codes
    headroom: float = 1.1  # of their ranges, for text that goes further than the calibration's


@dataclass(frozen=True)
class QuantizeOptions:
    """None leaves a choice to the recipe."""

    precision: str
    recipe: Recipe = "nearest"
    calibration: str | None = None
    keep_8bit: Collection[str] = ()
    block: int | None = None
    embedding_bits: int | None = None
    cache_bits: int | None = None
    max_kl: float | None = None
    may_rotate: bool = True

    def __post_init__(self) -> None:
        if self.recipe not in get_args(Recipe):
            raise QnnRunnerError(f"There is no recipe {self.recipe!r}. Choose {listed(get_args(Recipe), 'or')}.")
        for flag in (flag for flag, value in self._flags.items() if value is not None):
            precisions = ["w4a16"] if flag in ("--keep-8bit", "--block") else ["w8a16", "w4a16"]
            if self.precision not in precisions:
                raise QnnRunnerError(f"{flag} goes with --precision {listed(precisions, 'or')}.")
        for flag in ("--embedding-bits", "--cache-bits"):
            if self._flags[flag] not in (None, 8, 16):
                raise QnnRunnerError(f"{flag} cannot be {self._flags[flag]}. Give 8 or 16.")
        if self.block is not None and (self.block < _LEAST_BLOCK or self.block % _LEAST_BLOCK):
            raise QnnRunnerError(f"--block cannot be {self.block}. Give a multiple of {_LEAST_BLOCK}, such as 32.")

    @property
    def _flags(self) -> dict[str, object]:
        return {
            "--recipe": None if self.recipe == "nearest" else self.recipe,
            "--calibration": self.calibration,
            "--keep-8bit": self.keep_8bit or None,
            "--block": self.block,
            "--embedding-bits": self.embedding_bits,
            "--cache-bits": self.cache_bits,
            "--max-kl": self.max_kl,
        }

    @property
    def bits(self) -> int:
        return 4 if self.precision == "w4a16" else 8

    @property
    def steps(self) -> list[str]:
        """At 8 bits, GPTQ takes minutes to gain almost nothing."""
        if self.recipe == "auto":
            return [*(["rotated"] if self.may_rotate else []), "smoothed", *(["gptq"] if self.bits == 4 else [])]
        return [] if self.recipe == "nearest" else self.recipe.split("-")

    def as_asked(self, shapes: Shapes) -> Choices:
        *layers, head = shapes
        kept = {head}
        for pattern in self.keep_8bit:
            if not (named := [name for name in shapes if _names_module(pattern, name.removesuffix(".weight"))]):
                example = layers[0].removesuffix(".weight")
                raise QnnRunnerError(f"--keep-8bit {pattern} names no linear module. Give a name such as {example}.")
            kept.update(named)
        self._check_block([shapes[name][0] for name in layers if name not in kept])
        grids = {name: Grid(8) if name in kept else Grid(self.bits, self.block) for name in shapes}
        return Choices(grids, self.embedding_bits or 16, self.cache_bits or 8)

    def _check_block(self, input_sizes: Sequence[int]) -> None:
        for size in (size for size in input_sizes if self.block and size % self.block):
            raise QnnRunnerError(f"--block {self.block} does not divide a matrix's {size} inputs. Give one that does.")


def _names_module(pattern: str, module: str) -> bool:
    """A whole name, or whole parts of one (`down_proj`, `model.layers.3`), with `*` as a wildcard."""
    return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
