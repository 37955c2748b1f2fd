"""A GGUF file as a bundle of one shard. It holds weights and sizes, and llama.cpp builds the graph."""

from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle, Options
from context_bins.bundles.manifest import MAX_CONTEXT, check_lengths
from context_bins.contract import chain, roles
from context_bins.contract.graphs import Signature, WeightsFile
from context_bins.contract.tensors import DYNAMIC, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import find_checkpoint, model_ref
from context_bins.model.settings import Settings, model_settings
from context_bins.runtimes.gguf_file import GgufFile, read_gguf

_CHUNK = 32  # tokens that are compared together. llama.cpp's own batches leave no mark on what it saves
_MOST = {"block_count": 1 << 12, "attention.head_count": 1 << 12, "attention.head_count_kv": 1 << 12}
# By parts of their tensors' names. A converter may write the keys of layers that the model does not have.
_NOT_READ = {"_exps.": "a mixture of experts", ".ssm_": "recurrent layers", ".shortconv.": "recurrent layers"}


def gguf_bundle(path: Path, options: Options) -> Bundle:
    gguf = read_gguf(path)
    _refuse_unread(gguf)
    given = find_checkpoint(model_ref(options.model, options.adapter), weights=False) if options.model else None
    context = options.context or min(_size(gguf, "context_length"), MAX_CONTEXT)
    chunk = options.chunk or min(_CHUNK, context // 2)
    check_lengths(chunk, context)
    matrices = [tensor.type for tensor in gguf.tensors.values() if len(tensor.shape) == 2]
    weights = WeightsFile(path, max(each.block for each in matrices))
    signatures = [roles.with_shapes(_signature(gguf), width, context) for width in {chunk, 1}]
    graphs = [replace(roles.infer_graph(signature, 1), weights_file=weights) for signature in signatures]
    return Bundle(
        folder=path,
        pipelines=chain.link(graphs),
        settings=model_settings(given.folder) if given else Settings(),
        model=given.ref if given else None,
        text_folders=(given.folder,) if given else (),
        options=options,
    )


def head_size(gguf: GgufFile) -> int:
    return _size(gguf, "attention.key_length", _size(gguf, "embedding_length") // _size(gguf, "attention.head_count"))


def _refuse_unread(gguf: GgufFile) -> None:
    parts = gguf.keys.get("split.count")
    if isinstance(parts, int) and parts > 1:
        raise QnnRunnerError(f"{gguf.path} is one of {parts} parts. Join them with `llama-gguf-split --merge`.")
    table = gguf.tensors.get("token_embd.weight")
    if table is None or len(table.shape) != 2:
        raise QnnRunnerError(f"{gguf.path} holds no language model. Give the model's GGUF, and a run's with --dump.")
    for what in (what for part, what in _NOT_READ.items() if any(part in name for name in gguf.tensors)):
        raise QnnRunnerError(f"{gguf.path} has {what}, which is not read in a GGUF. `audit` can judge its text.")


def _size(gguf: GgufFile, key: str, default: int | None = None) -> int:
    stated = gguf.number(key)
    size = default if stated is None else stated
    if not isinstance(size, int) or not 0 < size <= _MOST.get(key, 1 << 31):
        raise QnnRunnerError(f"{gguf.path}: `{gguf.key(key)[:80]}` is {size}, which is no size. Convert it again.")
    return size


def _signature(gguf: GgufFile) -> Signature:
    heads = _size(gguf, "attention.head_count_kv", _size(gguf, "attention.head_count"))
    sizes = {"key": head_size(gguf), "value": _size(gguf, "attention.value_length", head_size(gguf))}
    vocabulary = gguf.tensors["token_embd.weight"].shape[0]

    def cache(group: str) -> list[TensorSpec]:
        return [
            TensorSpec(f"{group}.{layer}.{kind}", (1, heads, DYNAMIC, size), "float16")
            for layer in range(_size(gguf, "block_count"))
            for kind, size in sizes.items()
        ]

    inputs = (
        TensorSpec("input_ids", (1, DYNAMIC), "int32"),
        TensorSpec("attention_mask", (1, 1, DYNAMIC, DYNAMIC), "float32"),
        TensorSpec("position_ids", (1, DYNAMIC), "int32"),
        *cache("past_key_values"),
    )
    return Signature(gguf.path, inputs, (TensorSpec("logits", (1, DYNAMIC, vocabulary), "float32"), *cache("present")))
