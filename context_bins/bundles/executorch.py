"""An ExecuTorch program as shards. Its tensors are named after operators, so its wiring gives them their roles."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from context_bins.bundles.descriptions import as_it_says_itself
from context_bins.contract.graphs import Signature
from context_bins.contract.tensors import TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.runtimes.adaptor import INSTALL
from context_bins.runtimes.pte_file import DelegateCall, Method, read_methods
from context_bins.system import cache
from context_bins.system.binary_file import BinaryFile
from context_bins.system.files import file_identity
from context_bins.system.limits import check_space

_ARGUMENT = re.compile(r"input_(\d{1,6})_")
_FIRST_INPUTS = ("input_ids", "attention_mask", "position_ids")


def program_signatures(path: Path) -> Iterator[tuple[int, Signature]]:
    """Each with its shard."""
    for method in read_methods(path):
        names = _usual_names(path, method)
        for shard, call in enumerate(method.calls, 1):
            yield shard, _renamed(path, _signature(path, method, call), call, names)


def _usual_names(path: Path, method: Method) -> dict[int, str]:
    """By value. After the first inputs, and after the logits, come every layer's keys and then its values."""
    past, new = method.inputs[len(_FIRST_INPUTS) :], method.outputs[1:]
    if not past or len(past) != len(new) or len(past) % 2:
        raise QnnRunnerError(
            f"{path}: {method.name[:80]!r} has {len(method.inputs)} inputs and {len(method.outputs)} outputs. Only "
            "programs with ids, one mask, positions and a cache for each layer are read. Try `audit` on its text."
        )
    caches = [f"past_{kind}_{layer}" for kind in ("key", "value") for layer in range(len(past) // 2)]
    inputs = [*_FIRST_INPUTS, *(f"{name}_in" for name in caches)]
    outputs = ["logits", *(f"{name}_out" for name in caches)]
    names = dict(zip((*method.inputs, *method.outputs), (*inputs, *outputs), strict=True))
    for shard, call in enumerate(method.calls, 1):
        handed_on = [value for value in call.arguments if value not in names]
        names |= {value: f"shard_{shard}_result_{index}" for index, value in enumerate(handed_on)}
    return names


def _signature(path: Path, method: Method, call: DelegateCall) -> Signature:
    try:
        signatures = as_it_says_itself(_cut_out(path, call.binary))
    except QnnRunnerError as error:
        raise QnnRunnerError(f"{path} holds a binary that cannot be read. {error}") from error
    if not signatures:
        raise QnnRunnerError(f"Reading {path} takes one module of ExecuTorch, on x86 Linux. Run: {INSTALL}")
    for signature in signatures:
        if signature.binary and signature.binary.graph_name == method.name:
            return signature
    raise QnnRunnerError(f"{path} holds a binary with no graph {method.name[:80]!r}. Copy it again.")


def _cut_out(path: Path, span: range) -> Path:
    """QNN loads a binary from a file of its own, so it is copied into the cache."""
    key = hashlib.sha256(f"{file_identity(path)} {span}".encode()).hexdigest()
    cache.hold(binary := cache.entry_path("binaries", key).with_suffix(".bin"))
    if not binary.exists():
        check_space(binary, len(span))
        with cache.writing(binary) as scratch:
            BinaryFile(path, "an ExecuTorch program").at(span.start).array("uint8", len(span)).tofile(scratch)
    return binary


def _renamed(path: Path, signature: Signature, call: DelegateCall, names: Mapping[int, str]) -> Signature:
    """An input's name has the number of its argument. The outputs are the last arguments, in their order."""
    count, specs = len(signature.inputs), (*signature.inputs, *signature.outputs)
    numbers = [int(found[1]) for spec in signature.inputs if (found := _ARGUMENT.match(spec.name))]
    numbers += range(len(call.arguments) - len(signature.outputs), len(call.arguments))
    if (
        len(numbers) != len(specs)
        or len(set(numbers)) < len(specs)
        or not set(numbers) <= {*range(len(call.arguments))}
    ):
        raise QnnRunnerError(f"{path} calls a binary with other tensors than that has. Copy it again.")
    renamed: Sequence[TensorSpec] = [
        replace(spec, name=names[call.arguments[number]]) for spec, number in zip(specs, numbers, strict=True)
    ]
    own_names = tuple((new.name, old.name) for new, old in zip(renamed, specs, strict=True))
    binary = signature.binary and replace(
        signature.binary, shares_weights=call.shares_weights, own_names=own_names, program=path
    )
    return Signature(path, tuple(renamed[:count]), tuple(renamed[count:]), binary=binary)
