"""A tiny model of any causal LM type in transformers, and what the product makes of it."""

import contextlib
import copy
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from context_bins import QnnRunnerError
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from parity import check_run
from parity.reference.forward import FreeRun
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference
from qnn_runner import OrtBackend, Scheduler, open_bundle
from tests.support import graph_faults
from tests.support.models import VOCABULARY, some_ids

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, WINDOW, CONTEXT = 4, 6, 32
SIZES = [
    (64, "hidden_size", "d_model", "n_embd", "embedding_size", "hidden_size_global", "word_embed_proj_dim"),
    (96, "intermediate_size", "ffn_dim", "d_ff", "n_inner", "decoder_ffn_dim", "ffn_hidden_size",
         "intermediate_size_mlp"),
    (LAYERS, "num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers"),
    (4, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "num_experts", "num_local_experts",
        "n_routed_experts", "moe_num_experts", "swa_num_attention_heads"),
    (2, "num_key_value_heads", "num_experts_per_tok", "moe_k", "top_k_experts", "num_global_key_value_heads",
        "moe_topk", "swa_num_key_value_heads"),
    (16, "head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "kv_channels", "swa_head_dim"),
    (8, "qk_rope_head_dim", "qk_nope_head_dim", "hidden_size_per_layer_input", "rotary_dim"),
    (1, "n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "n_shared_experts"),
    (32, "moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size", "global_head_dim",
         "expert_ffn_hidden_size"),
    (VOCABULARY, "vocab_size", "vocab_size_per_layer_input"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads"),
    (8, "linear_key_head_dim", "mamba_d_state", "ssm_state_size", "mamba_n_heads", "mamba_num_heads",
        "mamba_chunk_size"),
    (16, "linear_value_head_dim", "mamba_d_head", "mamba_head_dim"),
    (128, "mamba_d_ssm"),
    (WINDOW, "sliding_window"),
]  # fmt: skip


_MIXED = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
# By default these have only one kind of layer, or none that attends among so few.
_MIXED_LAYERS = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": _MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv", "conv"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv", "conv"]},
}


class NoTinyModel(Exception):
    """transformers itself cannot build or run the type at these sizes."""


def tiny_keys(config):
    """The sizes to change in a type's default config, and in those within it."""
    defaults = vars(config)
    keys = {key: size for size, *names in SIZES for key in names if isinstance(defaults.get(key), int)}
    is_unset = {key for key in ("head_dim", "num_experts_per_tok", "n_shared_experts") if defaults.get(key, 0) is None}
    keys |= {key: size for size, *names in SIZES for key in names if key in is_unset}
    keys |= dict.fromkeys({"pad_token_id", "eos_token_id"} & defaults.keys(), 2)
    if "kv_lora_rank" in keys:
        keys = {key: size for key, size in keys.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    if config.model_type.startswith("gemma4"):  # its config keeps this one by layer
        keys |= {"global_head_dim": 32} if "head_dim" in keys else {}
    for key, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            keys[key] = {"model_type": value.model_type} | tiny_keys(value)
        elif key.endswith("layer_types") and isinstance(value, list):
            keys[key] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
    keys |= _MIXED_LAYERS.get(config.model_type, {})
    return keys


def make_tiny(model_type, folder, seed=0, auto=transformers.AutoModelForCausalLM, **settings):
    """The model, which is also saved."""
    try:
        keys = tiny_keys(transformers.AutoConfig.for_model(model_type)) | settings
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))
        with torch.device("meta"):
            size = auto.from_config(copy.deepcopy(config)).num_parameters()
        assert size < 100_000_000, "it stays large"
        torch.manual_seed(seed)
        model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(0, 0.5 if "embed" in name else 1.1 * parameter.shape[-1] ** -0.5)
            else:
                parameter.data.add_(0.15 * torch.randn_like(parameter))
        for factor in (buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")):
            factor.uniform_(0.5, 1.5)
        assert np.isfinite(logits_of(model, some_ids(4))).all()
        model.save_pretrained(folder)
    except Exception as error:
        raise NoTinyModel(repr(error)[:150]) from error
    return model


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()


def greedy_of(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits_of(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


@dataclass
class Outcome:
    """The refusals' messages. Whatever is wrong and not refused raises."""

    as_reference: str | None = None
    for_export: str | None = None


def try_type(model_type, folder, seed=0, **settings):
    with warnings.catch_warnings(action="ignore"):
        model, ids = make_tiny(model_type, folder / "model", seed, **settings), some_ids(20, seed)
    outcome = Outcome()
    with _noting_a_refusal(outcome, "as_reference", model.config):
        run = FreeRun(load_reference(find_checkpoint(folder / "model"), BundleTraits(CONTEXT)))
        ours, theirs = np.concatenate([run.logits(ids[:15]), run.logits(ids[15:])]), logits_of(model, ids)
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
    with _noting_a_refusal(outcome, "for_export", model.config):
        export(folder / "model", folder / "bundle", shards=2, chunk=8, context=CONTEXT)
    if outcome.for_export is None and outcome.as_reference:
        with OrtBackend(1) as backend:
            said = list(Scheduler(open_bundle(folder / "bundle"), backend).generate(ids[:11], 5))
        assert said == greedy_of(model, ids[:11], 5)
    elif outcome.for_export is None:
        with OrtBackend(1) as backend:
            report = check_run(open_bundle(folder / "bundle"), backend, ids[:11], 5)
        assert report.verdict == "match", (report.findings, report.coverage.gaps)
        assert report.generated.ids == greedy_of(model, ids[:11], len(report.generated.ids))
        _check_a_planted_fault(folder, ids, np.random.default_rng([seed, *model_type.encode()]))
    return outcome


@contextlib.contextmanager
def _noting_a_refusal(outcome, key, config):
    try:
        yield
    except QnnRunnerError as error:
        assert f"{config.model_type!r} is not supported" in str(error), error
        setattr(outcome, key, str(error))


def _check_a_planted_fault(folder, ids, random):
    layer = int(random.integers(LAYERS))
    graphs = [onnx.load(path, load_external_data=False).graph for path in sorted(folder.glob("bundle/Token*.onnx"))]
    matrices = [t.name for graph in graphs for t in graph.initializer if f".{layer}." in t.name and len(t.dims) == 2]
    name = str(random.choice(matrices))
    damage = graph_faults.change_weight(name, graph_faults.noise(0.5))
    damaged = graph_faults.edited_copy(folder / "bundle", folder / "damaged", damage)
    with OrtBackend(1) as backend:
        findings = check_run(open_bundle(damaged, verify=False), backend, ids[:11], 2).findings
    assert [(each.layer, f"{each.module}.weight") for each in findings] == [(layer, name)], (name, findings)
