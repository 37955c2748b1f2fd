"""GGUF files of tiny models, the real llama.cpp on them, and stand-ins for what it and GenieX save."""

import json
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
import torch
import transformers

from tests.support.models import whole_model

BUILD = Path(__file__).parents[2] / ".llama"
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}


def as_neighbours(rows, head_size):
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf(checkpoint, path, kind="F16", reorders=True, damage=None, **keys):
    """As llama.cpp's converter does it. `damage` gets each name and tensor, and a key that is None is left out."""
    config, tokenizer = (
        each.from_pretrained(checkpoint) for each in (transformers.AutoConfig, transformers.AutoTokenizer)
    )
    architecture, head_size = config.model_type, config.hidden_size // config.num_attention_heads
    writer, vocabulary = gguf.GGUFWriter(path, architecture), tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads((checkpoint / "tokenizer.json").read_text())["model"]["merges"]
    usual = {
        "block_count": config.num_hidden_layers,
        "context_length": 256,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": vocabulary,
        "token_types": [3 if token in tokenizer.get_added_vocab() else 1 for token in vocabulary],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
        "chat_template": tokenizer.chat_template,
    }
    for key, value in (usual | keys).items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for own_name, values in safetensors.numpy.load_file(checkpoint / "model.safetensors").items():
        name = names.get_name(own_name, (".weight", ".bias"))
        if reorders and architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            values = as_neighbours(values, head_size)
        values = np.ascontiguousarray(damage(name, values) if damage else values)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def run(program, *arguments):
    command = [BUILD / "bin" / program, *map(str, arguments), "--threads", "1"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]


def save_session(model, path, text, *flags, count=8):
    cache = ["--prompt-cache", path, "--prompt-cache-all"]
    run("llama-completion", "-m", model, "-p", text, "-n", count, "-c", 256, "-no-cnv", "--seed", 0, *cache, *flags)
    return path


def save_results(model, path, text, *flags):
    run("llama-results", "-m", model, "-p", text, "-c", 256, "-o", path, *flags)
    return path


def true_cache(checkpoint, ids):
    """Keys and values, each [layers, H, tokens, D]."""
    with torch.inference_mode():
        layers = whole_model(checkpoint)(torch.tensor([ids]), use_cache=True).past_key_values.layers
    return [np.stack([getattr(layer, kind)[0].numpy() for layer in layers]) for kind in ("keys", "values")]


def stand_in_session(checkpoint, path, ids, version=9, has_ids=True):
    """Of a Llama, in f16, from transformers' own cache. GenieX leaves the ids out."""
    keys, values = true_cache(checkpoint, ids)
    keys = as_neighbours(keys.T, keys.shape[3]).T
    listed = ids if has_ids else []
    parts = [struct.pack(f"<4sII{len(listed)}iI5sII", b"nsgg", version, len(listed), *listed, 5, b"llama", 1, len(ids))]
    parts += [struct.pack("<iIi", position, 1, 0) for position in range(len(ids))]
    parts.append(struct.pack("<II", 0, len(keys)) + (bytes(8) if version == 11 else b""))
    for layer in (*keys, *values):
        rows = layer.swapaxes(0, 1).astype(np.float16)
        parts.append(struct.pack("<iQ", 1, rows[0].nbytes) + rows.tobytes())
    path.write_bytes(b"".join(parts))
    return path
