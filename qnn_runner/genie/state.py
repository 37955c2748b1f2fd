"""The folder that `genie-t2t-run --save` writes: the ids, and every layer's keys and values.

The layout was worked out from files that QAIRT 2.51 made. Whatever does not add up is refused.
"""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from context_bins.bundles.manifest import MAX_CONTEXT
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, require_file

DIALOG, _IDS, _CACHE = "dialog.json", "token-history-slot-0", "kv-slot-0.primary.qnn-htp"
_HEADER = struct.Struct("<II2xHHH")  # tensors, a mark, heads, channels, tokens
_MARK = 0xC0DE
_SCALE = np.dtype("<f8")  # one for each tensor, at the end
_SAVE_AGAIN = "Save it again with `genie-t2t-run --save FOLDER`, and copy the whole folder."
_OTHER_RELEASE = "States are read as QAIRT 2.51 writes them. With another release, dump the tensors instead."


class _Dialog(BaseModel):
    cached: PositiveInt = Field(alias="n-past")
    prompt: NonNegativeInt = Field(alias="n-prompt")
    generated: NonNegativeInt = Field(alias="n-generated")
    turns: PositiveInt = Field(1, alias="n-queries")


@dataclass(frozen=True, eq=False)
class GenieState:
    folder: Path
    history: Array  # the ids. Each later turn repeats the last one of the turn before
    turns: int
    generated: int  # in the last turn. Its last token has no row in the cache
    keys: Array  # [layers, H, tokens, D], as stored
    values: Array
    scales: Array  # [2, layers], 0 for float

    @property
    def layers(self) -> int:
        return len(self.keys)

    @property
    def tokens(self) -> int:
        return int(self.keys.shape[2])


def is_genie_state(folder: Path) -> bool:
    return folder.is_dir() and any(path.name == DIALOG or path.name.startswith("kv-") for path in folder.iterdir())


def read_state(folder: Path, dtype: str) -> GenieState:
    """`dtype` is that of the bundle's cache, which the file does not state."""
    for name in (name for name in (DIALOG, _IDS, _CACHE) if not (folder / name).is_file()):
        raise QnnRunnerError(f"{folder} is a Genie state without its file {name}. {_SAVE_AGAIN} {_OTHER_RELEASE}")
    dialog = read_json(folder / DIALOG, _Dialog)
    keys, values, scales = _read_cache(folder / _CACHE, np.dtype(dtype))
    if keys.shape[2] != dialog.cached:
        raise QnnRunnerError(
            f"{folder / _CACHE} holds {keys.shape[2]} tokens, and {DIALOG} says {dialog.cached}. {_SAVE_AGAIN} "
            "End the dialog before its context is full."
        )
    history = _read_history(folder / _IDS, dialog)
    return GenieState(folder, history, dialog.turns, dialog.generated, keys, values, scales)


def _read_cache(path: Path, dtype: np.dtype[np.generic]) -> tuple[Array, Array, Array]:
    with require_file(path).open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise QnnRunnerError(f"{path} is cut: it has {len(header)} bytes. {_SAVE_AGAIN}")
    tensors, mark, heads, channels, tokens = _HEADER.unpack(header)
    if mark != _MARK or tensors % 2 or not all((tensors, heads, channels, tokens)):
        raise QnnRunnerError(f"{path} does not start as a Genie cache does. {_OTHER_RELEASE}")
    count, size = tensors * heads * channels * tokens, path.stat().st_size
    wanted = _HEADER.size + count * dtype.itemsize + tensors * _SCALE.itemsize
    if size != wanted:
        raise QnnRunnerError(
            f"{path} has {size} bytes, but its {tensors // 2} layers of {tokens} tokens take {wanted} in this bundle's "
            f"{dtype.name}. It is cut, or from another bundle. {_SAVE_AGAIN} {_OTHER_RELEASE}"
        )
    keys, values = np.fromfile(path, dtype, count, offset=_HEADER.size).reshape(2, tensors // 2, heads, -1)
    scales = np.fromfile(path, _SCALE, offset=size - tensors * _SCALE.itemsize).reshape(2, -1)
    keys = keys.reshape(-1, heads, channels, tokens).swapaxes(2, 3)
    return keys, values.reshape(keys.shape), scales


def _read_history(path: Path, dialog: _Dialog) -> Array:
    size, word = require_file(path, 8 * MAX_CONTEXT).stat().st_size, np.dtype("<i4")
    if size % word.itemsize or not dialog.cached < size // word.itemsize <= dialog.cached + dialog.turns:
        raise QnnRunnerError(
            f"{path} has {size} bytes, which are not the ids of {dialog.cached} cached tokens and the one that was "
            f"chosen last. {_SAVE_AGAIN}"
        )
    if not 0 < dialog.generated <= dialog.cached:
        raise QnnRunnerError(
            f"{path.with_name(DIALOG)} says that {dialog.generated} tokens were generated. {_SAVE_AGAIN}"
        )
    return np.fromfile(path, word)
