"""A PEFT adapter, loaded by peft itself, merged one module at a time, and checked against peft's own `forward`."""

import dataclasses
import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from context_bins.contract.tensors import Array
from context_bins.decoder.streaming import Read, StreamedModel
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from context_bins.system.cache import entry_path
from context_bins.system.files import file_identity, read_json
from context_bins.system.progress import log

_SAME_LOGITS = 1e-3  # of a token's spread. Merging changes float32's rounding, and with it the logits by 1e-5.
_RANDOM_IDS, _NAMED_IDS = 8, 56
_ORDINARY = re.compile(r"r|\w*(alpha|dropout)|target_modules|inference_mode|revision|auto_mapping|base_model_\w+")
_BOOKKEEPING = ("peft_type", "peft_version", "task_type")

_CHECK_IT = "Check its adapter_config.json, and that it is this model's."
_NOT_WEIGHTS = "Use an adapter that peft's merge_and_unload() can turn into weights of this architecture."
_GIVE_MERGED = "If you have the model with this adapter merged in, give that as the model, with no adapter."


class Adapter:
    """`read` gives the base model's tensors, and `identity` changes whenever they or the adapter do."""

    def __init__(self, folder: Path, config: Any, read: Read, identity: str) -> None:
        if not find_spec("peft"):
            raise QnnRunnerError(
                f"{folder} holds an adapter, which needs the extra `adapters`. In a clone, run: "
                "pip install '.[adapters]'"
            )
        self._folder, self._config, self._read = folder, config, read
        self._keys = read_json(folder / ADAPTER_CONFIG, dict[str, Any])
        self._described = f"The adapter in {folder}"
        self._check_config()
        self._base, self._wrapped = self._load(seed=0)
        passed = entry_path("reference", _digest(identity))
        if not passed.exists():
            self._check_against_peft()
            passed.touch()

    def changes(self, name: str) -> bool:
        return self._base.replaced_above(name) is not None or self._base.was_overwritten(name)

    def merged(self, name: str) -> Array:
        if not self.changes(name):
            return self._read(name)
        replaced = self._base.replaced_above(name)
        path = replaced or name.rpartition(".")[0]
        with self._refusing(f"cannot be merged into {path}", _NOT_WEIGHTS):
            module = self._base.filled_copy(path)
            plain = _unwrapped(module) if replaced else module
            values = plain.state_dict()[name.removeprefix(f"{path}.")]
        return np.ascontiguousarray(values.float().numpy())

    def _check_config(self) -> None:
        """Before loading, since peft drops a key that it does not know, and a mixture loads whatever files it names."""
        import peft

        with self._refusing("has a config that peft cannot read", f"Correct its {ADAPTER_CONFIG}, or upgrade peft."):
            config = peft.PeftConfig.from_peft_type(**self._keys)
        defaults = _defaults(config)
        if unknown := [key for key, value in self._keys.items() if value and key not in defaults]:
            raise QnnRunnerError(
                f"{self._described} sets `{unknown[0]}`, which peft {peft.__version__} does not know and would ignore. "
                f"Upgrade peft; or, if that does not change the result, take it out of {ADAPTER_CONFIG}."
            )
        self._described += f" ({', '.join([self._keys['peft_type'], *_unusual(self._keys, defaults)])})"
        if not getattr(peft.PEFT_TYPE_TO_TUNER_MAPPING.get(config.peft_type), "tuner_layer_cls", None):
            raise QnnRunnerError(f"{self._described} acts on more than the weights. {_NOT_WEIGHTS}")

    def _load(self, seed: int) -> tuple[StreamedModel, Any]:
        import peft

        base, folder = StreamedModel(self._config, self._read), str(self._folder)
        with self._refusing(f"has a damaged {ADAPTER_WEIGHTS}", "Download or copy it again."):
            stored = safe_open(self._folder / ADAPTER_WEIGHTS, framework="pt")
        with self._refusing("does not fit the model", f"{_CHECK_IT} {_GIVE_MERGED}"):
            self._check_vocabulary(base.model, stored)
            with base.being_wrapped(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                wrapped = peft.PeftModel.from_pretrained(base.model, folder, torch_device="cpu")
                result = wrapped.load_adapter(folder, "default", torch_device="cpu")  # this says what had no place
        for key in (key for key in result.unexpected_keys if not _is_a_second_copy(stored, key)):
            raise QnnRunnerError(f"{self._described} does not fit the model, which has no place for {key}. {_CHECK_IT}")
        for key in result.missing_keys:
            raise QnnRunnerError(f"{self._described} does not fit the model: {key} is missing. {_CHECK_IT}")
        return base, wrapped

    def _check_vocabulary(self, model: Any, stored: safe_open) -> None:
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        paths = "|".join(re.escape(path) for path, module in model.named_modules() if module in tables)
        tokens, width = tables[0].weight.shape
        for key in stored.offset_keys():
            shape = stored.get_slice(key).get_shape()
            if re.search(rf"\.({paths})(\S*\.base_layer)?\.weight$", key) and shape[1] == width and shape[0] != tokens:
                raise QnnRunnerError(
                    f"{self._described} has a vocabulary of {shape[0]} tokens, and the model has {tokens}. If the "
                    f"model was resized for it, call resize_token_embeddings({shape[0]}) on the model, save it with "
                    "the adapter's tokenizer, and give that folder as the model, with this adapter."
                )

    def _check_against_peft(self) -> None:
        """peft's side is loaded anew with another seed, which shows what is drawn at random and not stored."""
        log.info("Checking the merged weights against peft.")
        ids = _probe(self._keys, self._config.get_text_config(decoder=True).vocab_size)
        with self._refusing("cannot be merged a module at a time", _GIVE_MERGED):
            plain = StreamedModel(self._config, self.merged)
            ours = plain.logits(plain.model, ids)
            if misread := self._base.misread:
                raise ValueError(f"peft computes with {misread[0]} before it comes to that module")
            base, wrapped = self._load(seed=1)
            theirs = base.logits(wrapped, ids)
            if (error := _error(ours, theirs)) <= _SAME_LOGITS:
                return
            is_random = _error(self._base.logits(self._wrapped, ids), theirs) > _SAME_LOGITS
        if is_random:
            problem = "gives another model each time that peft loads it"
        elif np.isfinite(error):
            problem = f"gives other logits when it is merged than peft's own, by {error:.1%}"
        else:
            problem = "gives NaN or infinity when it is merged a module at a time"
        raise QnnRunnerError(f"{self._described} {problem}. {_GIVE_MERGED}")

    @contextmanager
    def _refusing(self, problem: str, advice: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # peft's advice on training and saving
                yield
        except (QnnRunnerError, MemoryError, OSError):
            raise
        except Exception as error:  # peft reports a bad adapter with many exception types.
            reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise QnnRunnerError(f"{self._described} {problem}: {reason}. {advice}") from error


def _unwrapped(module: Any) -> Any:
    """What peft's `merge_and_unload` puts in its place."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if not hasattr(module, "merge"):
        raise ValueError(f"peft has put another {type(module).__name__} there")
    module.merge()
    return module.get_base_layer()


def _is_a_second_copy(stored: safe_open, key: str) -> bool:
    """peft stores a resized table under its wrapper's name too, and never reads that."""
    outer = re.sub(r"\.\w+(?=\.\w+$)", "", key)
    return {key, outer} <= {*stored.offset_keys()} and torch.equal(stored.get_tensor(key), stored.get_tensor(outer))


def _defaults(config: Any) -> dict[str, Any]:
    fields = dataclasses.fields(config)
    return {each.name: each.default_factory() if callable(each.default_factory) else each.default for each in fields}


def _unusual(keys: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """The options that a refusal may be owed to."""
    changed = (key for key, value in keys.items() if value and value != defaults[key])
    return [f"{key}={keys[key]!s:.40}" for key in changed if key not in _BOOKKEEPING and not _ORDINARY.fullmatch(key)]


def _probe(keys: dict[str, Any], vocabulary: int) -> Tensor:
    """[1, tokens]. An adapter may act on certain tokens only, so each number in its config is taken for an id."""
    numbers = (int(each) for each in re.findall(r"(?<=[\[ ])\d+(?=[,\]}])", str(keys)))
    named = [number for number in numbers if number < vocabulary]
    random = np.random.default_rng(0).integers(vocabulary, size=_RANDOM_IDS).tolist()
    return torch.tensor([[*named[:: len(named) // _NAMED_IDS + 1], *random]])


def _error(logits: Tensor, wanted: Tensor) -> float:
    """Of the worst token."""
    return float(((logits - wanted).square().mean(-1).sqrt() / wanted.std(-1)).max())


def _digest(identity: str) -> str:
    """Of all that the check depends on."""
    code = [file_identity(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(repr([identity, code, *map(version, ("peft", "transformers"))]).encode()).hexdigest()
