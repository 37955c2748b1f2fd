"""A GGUF's tensors as weights, in PyTorch's order of channels."""

import re
from collections.abc import Hashable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import helper

from context_bins.bundles.llama_cpp import head_size
from context_bins.contract.tensors import Array
from context_bins.editing.stored import Storage, Use, Weight
from context_bins.editing.workspace import CannotEdit
from context_bins.graph_files.quant_params import QuantParams
from context_bins.runtimes.gguf_file import GgufFile, GgufTensor, in_halves, read_gguf
from context_bins.system.files import file_identity

_TABLE, _HEAD = "token_embd.weight", "output.weight"
_IN_A_LAYER = re.compile(r"blk\.(\d{1,6})\.(\w+)\.(weight|bias)")
_ORDER = (  # in which a layer reads them
    *("attn_norm", "attn_qkv", "attn_q", "attn_q_norm", "attn_k", "attn_k_norm", "attn_v", "attn_output"),
    *("post_attention_norm", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down"),
)
_SCALED_TOGETHER = 32  # values, in GGML's larger blocks too


class _Tensor(Storage):
    def __init__(self, gguf: GgufFile, tensor: GgufTensor) -> None:
        self._gguf, self._tensor = gguf, tensor
        self.name, self.shape = tensor.name, tensor.shape

    @property
    def identity(self) -> Hashable:
        return file_identity(self._gguf.path), self.name

    def read(self) -> Array:
        values, size = self._tensor.read(), head_size(self._gguf)
        is_paired = self._gguf.reorders_pairs and re.search(r"\.attn_[qk]\.", self.name)
        return in_halves(values, 0, size) if is_paired and not (len(values) % size or size % 2) else values

    def write(self, values: Array, bits: int | None) -> None:
        raise CannotEdit("A GGUF is not changed. Convert the model again.")

    def quant_params(self) -> QuantParams | None:
        return self._even_grid

    @cached_property
    def _even_grid(self) -> QuantParams | None:
        """Each type places its codes in its own way. This is the even grid of as many, over each block's range."""
        kind = self._tensor.type
        if kind.block == 1 or len(self.shape) != 2:
            return None
        middle, blocks = 2 ** (kind.bits - 1), self.read().reshape(self.shape[0], -1, _SCALED_TOGETHER)
        scale = np.maximum(blocks.max(axis=2), -blocks.min(axis=2)) / middle
        return QuantParams(kind.bits, scale, np.broadcast_to(np.float32(middle), scale.shape), 1, _SCALED_TOGETHER)


def gguf_weights(path: Path) -> Iterator[Weight]:
    """A model with no head of its own uses its table."""
    gguf = read_gguf(path)

    def weight(name: str, use: Use) -> Weight:
        tensor = gguf.tensors[name]
        reader = helper.make_node(tensor.type.kind.name, [""], [name], name)  # stands for llama.cpp's own
        return Weight(_Tensor(gguf, tensor), use, reader, is_transposed=False)

    yield weight(_TABLE, "table")
    for name in sorted(gguf.tensors.keys() - {_TABLE, _HEAD}, key=_place):
        axes = len(gguf.tensors[name].shape)
        if axes <= 2 and not name.startswith("rope_"):
            yield weight(name, "matrix" if axes == 2 else "vector")
    yield weight(_HEAD if _HEAD in gguf.tensors else _TABLE, "matrix")


def _place(name: str) -> tuple[float, int, bool, str]:
    found = _IN_A_LAYER.fullmatch(name)
    rank = _ORDER.index(found[2]) if found and found[2] in _ORDER else len(_ORDER)
    return int(found[1]) if found else np.inf, rank, name.endswith("bias"), name
