"""The folder that `genie-t2t-run --save` writes: the ids, and every layer's keys and values.

The layout was worked out from files that QAIRT 2.48 and 2.51 made. Whatever does not add up is refused.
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
from qnn_runner.states.saved import SavedState

OLDEST_RELEASE, NEWEST_RELEASE = (2, 48), (2, 51)
WITHOUT_GENIE = "`parity` without --genie and --dump checks the same binaries, and `inspect` the config."
DIALOG = "dialog.json"
_HEADER = struct.Struct("<II2xHHH")  # tensors, a mark, heads, channels, tokens
_MARK = 0xC0DE
_SCALE = np.dtype("<f8")  # one for each tensor, at the end
_SAVE_AGAIN = "Save it again with `genie-t2t-run --save FOLDER`, and copy the whole folder."
_OTHER_RELEASE = "States are read as QAIRT 2.48 to 2.51 write them, so use one of those."


@dataclass(frozen=True)
class _Layout:
    ids: str
    cache: str
    holds_last_choice: bool  # among the ids. `last-tok` has it in any case


_SINCE_2_49 = _Layout("token-history-slot-0", "kv-slot-0.primary.qnn-htp", holds_last_choice=True)
_OF_2_48 = _Layout("token-history", "kv-cache.primary.qnn-htp", holds_last_choice=False)


class _Dialog(BaseModel):
    cached: PositiveInt = Field(alias="n-past")
    prompt: NonNegativeInt = Field(alias="n-prompt")
    generated: NonNegativeInt = Field(alias="n-generated")
    turns: PositiveInt = Field(1, alias="n-queries")
    last_choice: int = Field(alias="last-tok", ge=-(1 << 31), lt=1 << 31)


@dataclass(frozen=True)
class CacheForm:
    """What the file does not state."""

    dtype: str
    tensors_a_layer: int  # of keys: one, or one for each head
    forecast_rows: int = 0  # that the config may have put before the first token


@dataclass(frozen=True)
class _Tokens:
    history: Array
    rows: range  # of the cache, that hold them
    generated: int  # 0 if a stop sequence took its whole answer back


def is_genie_state(folder: Path) -> bool:
    return folder.is_dir() and any(path.name == DIALOG or path.name.startswith("kv-") for path in folder.iterdir())


def read_state(folder: Path, form: CacheForm) -> SavedState:
    is_older = any((folder / name).exists() for name in (_OF_2_48.ids, _OF_2_48.cache))
    if is_older and any((folder / name).exists() for name in (_SINCE_2_49.ids, _SINCE_2_49.cache)):
        raise QnnRunnerError(f"{folder} holds states of two releases of Genie. Empty it, and save the state again.")
    layout = _OF_2_48 if is_older else _SINCE_2_49
    for name in (name for name in (DIALOG, layout.ids, layout.cache) if not (folder / name).is_file()):
        raise QnnRunnerError(f"{folder} is a Genie state without its file {name}. {_SAVE_AGAIN} {_OTHER_RELEASE}")
    dialog = read_json(folder / DIALOG, _Dialog)
    keys, values, scales = _read_cache(folder / layout.cache, form)
    ids, rows = _read_ids(folder / layout.ids), keys.shape[2]
    if rows < dialog.cached:
        raise QnnRunnerError(
            f"{folder / layout.cache} holds {rows} tokens, and {DIALOG} says {dialog.cached}. Save a state before the "
            "context is full, and copy the whole folder."
        )
    is_speculative = bool(form.forecast_rows) and len(ids) < dialog.cached
    if is_speculative:
        tokens = _prompt_after_a_forecast(folder, dialog, ids, range(form.forecast_rows, rows))
    else:
        tokens = _all_tokens(folder, dialog, ids, rows, layout)
    kept = np.s_[:, :, tokens.rows.start : tokens.rows.stop]
    return SavedState(
        folder, tokens.history, keys[kept], values[kept], scales, dialog.turns, tokens.generated, is_speculative
    )


def _all_tokens(folder: Path, dialog: _Dialog, ids: Array, rows: int, layout: _Layout) -> _Tokens:
    """A stop sequence takes its tokens back from the ids and from `n-past`, and leaves spoiled rows in the cache."""
    taken_back = rows - dialog.cached
    was_the_last_token = taken_back == 1 and dialog.last_choice not in ids[-1:]
    if taken_back and dialog.turns > 1 and not was_the_last_token:
        raise QnnRunnerError(
            f"In {folder}, a stop-sequence has left spoiled rows in the cache, and the state does not say in which "
            "turn. Later turns attend to them. Save a state after the first turn, or stop with `eos-token` alone."
        )
    history = ids if layout.holds_last_choice else np.append(ids, dialog.last_choice)
    if not dialog.cached < len(history) <= dialog.cached + dialog.turns:
        raise QnnRunnerError(
            f"{folder / layout.ids} is not the ids of its {dialog.cached} cached tokens. {_SAVE_AGAIN} If the dialog's "
            "`type` is not `basic`, put its config beside the binaries, or run it as `basic`."
        )
    if not max(taken_back, 1) <= dialog.generated <= rows:
        raise QnnRunnerError(f"{folder / DIALOG} says that {dialog.generated} tokens were generated. {_SAVE_AGAIN}")
    return _Tokens(history, range(dialog.cached), dialog.generated - taken_back)


def _prompt_after_a_forecast(folder: Path, dialog: _Dialog, ids: Array, rows: range) -> _Tokens:
    """How Genie saves the guesses that it has accepted is not known, so only the first choice is kept."""
    if dialog.turns > 1 or not 0 < dialog.prompt <= len(ids) or len(ids) - len(rows) not in (0, 1):
        raise QnnRunnerError(
            f"The ids in {folder} cannot be paired with the rows after a forecast prefix of {rows.start}. Save a state "
            "after the first turn, with `max-num-tokens` 1 and the bundle's config."
        )
    return _Tokens(np.append(ids, dialog.last_choice)[: dialog.prompt + 1], rows[: dialog.prompt], generated=1)


def _read_cache(path: Path, form: CacheForm) -> tuple[Array, Array, Array]:
    dtype = np.dtype(form.dtype)
    with require_file(path).open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise QnnRunnerError(f"{path} is cut: it has {len(header)} bytes. {_SAVE_AGAIN}")
    tensors, mark, heads, channels, tokens = _HEADER.unpack(header)
    if mark != _MARK or tensors % 2 or not all((tensors, heads, channels, tokens)):
        raise QnnRunnerError(f"{path} does not start as a Genie cache does. {_OTHER_RELEASE}")
    count, size = tensors * heads * channels * tokens, path.stat().st_size
    wanted = _HEADER.size + count * dtype.itemsize + tensors * _SCALE.itemsize
    layers, rest = divmod(tensors // 2, form.tensors_a_layer)
    if rest:
        raise QnnRunnerError(f"{path} has no tensor for each head, as this bundle has. Give the bundle that Genie ran.")
    if size != wanted:
        raise QnnRunnerError(
            f"{path} has {size} bytes, but its {layers} layers of {tokens} tokens take {wanted} in this bundle's "
            f"{dtype.name}. It is cut, or from another bundle. {_SAVE_AGAIN} {_OTHER_RELEASE}"
        )
    keys, values = np.fromfile(path, dtype, count, offset=_HEADER.size).reshape(2, layers, -1)
    scales = np.fromfile(path, _SCALE, offset=size - tensors * _SCALE.itemsize).repeat(heads).reshape(2, layers, -1)
    keys = keys.reshape(layers, -1, channels, tokens).swapaxes(2, 3)
    return keys, values.reshape(keys.shape), scales


def _read_ids(path: Path) -> Array:
    size, word = require_file(path, 8 * MAX_CONTEXT).stat().st_size, np.dtype("<i4")
    if size % word.itemsize:
        raise QnnRunnerError(f"{path} is cut: it has {size} bytes. {_SAVE_AGAIN}")
    return np.fromfile(path, word)
