"""The cases and their truths, which are model-labelled. Each links to the report that it re-creates."""

from dataclasses import dataclass
from typing import Literal

from . import checkpoint_edits, graph_edits
from . import host_variants as hosts
from .checkpoint_edits import CheckpointEdit, set_config
from .graph_edits import GraphEdit
from .host import Host
from .models import LAYERS

EVERY_LAYER = tuple(range(LAYERS))


@dataclass(frozen=True)
class Truth:
    origin: Literal["host", "graph"]
    summary: str
    causes: tuple[str, ...]  # the names that would be true of it; there may be none
    layers: tuple[int, ...] = ()  # of a graph's fault; empty for one after the last layer
    modules: tuple[str, ...] = ()  # parts of the names of the modules that are at fault


@dataclass(frozen=True)
class Case:
    name: str
    url: str | None
    family: str
    truth: Truth | None = None  # None if it is healthy
    precision: Literal["float", "w8a16", "w4a16"] = "float"
    evidence: Literal["tensors", "logits"] = "tensors"
    host: type[Host] = Host
    checkpoint_edit: CheckpointEdit | None = None
    graph_edit: GraphEdit | None = None


HOST_FAULTS = [
    Case(
        "slot-skipped",
        "https://github.com/microsoft/onnxruntime-genai/pull/2354",
        "qwen2",
        Truth(
            "host",
            "decoding starts one slot and one position late, and attends to the unwritten slot",
            ("position-offset", "mask-alignment", "kv-shifted"),
        ),
        host=hosts.SkipsSlotAfterPrompt,
    ),
    Case(
        "prompt-counted-twice",
        "https://github.com/skyzh/tiny-llm/pull/46",
        "qwen2",
        Truth("host", "decoding starts at twice the prompt's length", ("position-offset",)),
        evidence="logits",
        host=hosts.CountsPromptTwice,
    ),
    Case(
        "chunks-counted-twice",
        "https://github.com/mlx-node/mlx-node/pull/33",
        "qwen3",
        Truth("host", "each prompt chunk starts at twice its offset", ("position-offset",)),
        precision="w4a16",
        host=hosts.CountsChunksTwice,
    ),
    Case(
        "prefill-not-causal",
        "https://github.com/Mikyx-1/TinyLLM/pull/18",
        "llama",
        Truth("host", "prompt tokens see the later ones of their chunk", ("mask-alignment",)),
        precision="w8a16",
        host=hosts.NoCausalMask,
    ),
    Case(
        "triangle-ignores-cache",
        "https://github.com/hyprstream/hyprstream/pull/1521",
        "llama",
        Truth("host", "a later chunk's causal triangle starts at the text's first token", ("mask-alignment",)),
        evidence="logits",
        host=hosts.TriangleIgnoresCache,
    ),
    Case(
        "window-one-too-wide",
        "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/2656",
        "gemma3_text",
        Truth("host", "the sliding mask opens one token too many", ("mask-alignment", "config-field")),
        host=hosts.WindowOneTooWide,
    ),
    Case(
        "sliding-rope-scaled",
        "https://github.com/antonellof/ferrox/issues/39",
        "gemma3_text",
        Truth("host", "sliding layers get the global layers' linear scaling", ("rope-scaling", "config-field")),
        host=hosts.ScalesSlidingRope,
    ),
    Case(
        "global-rope-unscaled",
        "https://github.com/Blaizzy/mlx-vlm/pull/1709",
        "gemma3_text",
        Truth("host", "global layers lack their linear scaling", ("rope-scaling", "config-field")),
        evidence="logits",
        host=hosts.IgnoresRopeScaling,
    ),
    Case(
        "rope-parameters-unread",
        "https://github.com/Open-Athena/MarinFold/pull/184",
        "llama",
        Truth("host", "the default base and no scaling", ("rope-theta", "rope-scaling", "config-field")),
        precision="w8a16",
        evidence="logits",
        host=hosts.IgnoresRopeParameters,
    ),
    Case(
        "yarn-mscale-unread",
        "https://github.com/sgl-project/sglang/pull/22711",
        "mistral",
        Truth("host", "YaRN's tables are 1.28 times too large", ("rope-scaling", "attention-scale", "config-field")),
        evidence="logits",
        host=hosts.IgnoresYarnMscale,
    ),
    Case(
        "frequencies-in-bfloat16",
        "https://github.com/sgl-project/sglang-jax/issues/1472",
        "qwen3",
        Truth("host", "RoPE's frequencies are rounded to bfloat16", ("resolution", "dtype-mismatch")),
        host=hosts.RoundsFrequencies,
    ),
    Case(
        "head-loses-rows",
        "https://github.com/tenstorrent/tt-metal/issues/54413",
        "llama",
        Truth("host", "the first four cache rows of the second head stay zero", ("kv-stale",)),
        precision="w8a16",
        host=hosts.LosesRowsOfOneHead,
    ),
    Case(
        "padding-evicts-window",
        "https://github.com/cactus-compute/cactus/pull/716",
        "gemma2",
        Truth("host", "the last chunk's pad rows overwrite live rows of the sliding cache", ("kv-stale",)),
        host=hosts.PaddingEvictsWindow,
    ),
]

GRAPH_FAULTS = [
    Case(
        "qk-rows-in-other-order",
        "https://github.com/ggml-org/llama.cpp/pull/22611",
        "llama",
        Truth(
            "graph",
            "the rows of q and k are ordered for the other RoPE pairing",
            ("rope-pairing", "weights-differ"),
            EVERY_LAYER,
            ("q_proj", "k_proj"),
        ),
        precision="w4a16",
        checkpoint_edit=checkpoint_edits.interleave_rope_rows,
    ),
    Case(
        "gain-offset-omitted",
        "https://github.com/pytorch/executorch/pull/19901",
        "gemma3_text",
        Truth("graph", "norms multiply by w, not by 1 + w", ("weights-differ",), EVERY_LAYER, ("norm",)),
        precision="w8a16",
        checkpoint_edit=checkpoint_edits.omit_gain_offset,
    ),
    Case(
        "biases-dropped",
        "https://github.com/sbryngelson/ANEForge/pull/253",
        "qwen2",
        Truth(
            "graph",
            "q, k and v have no biases",
            ("weights-differ", "config-field"),
            EVERY_LAYER,
            ("q_proj", "k_proj", "v_proj"),
        ),
        evidence="logits",
        checkpoint_edit=checkpoint_edits.drop_biases,
    ),
    Case(
        "head-wrongly-tied",
        "https://github.com/Blaizzy/mlx-vlm/pull/1193",
        "qwen2",
        Truth("graph", "the embedding stands in for the head", ("weights-differ", "config-field"), (), ("lm_head",)),
        precision="w8a16",
        checkpoint_edit=checkpoint_edits.use_embedding_as_head,
    ),
    Case(
        "nope-layer-rotated",
        "https://github.com/pytorch/executorch/issues/22043",
        "smollm3",
        Truth("graph", "the layer without RoPE gets it", ("config-field",), (3,), ("self_attn",)),
        checkpoint_edit=set_config(no_rope_layers=[1] * LAYERS),
    ),
    Case(
        "residual-multiplier-unread",
        "https://github.com/OpenNMT/CTranslate2/pull/1882",
        "granite",
        Truth("graph", "blocks are added at full size", ("config-field", "output-scale"), EVERY_LAYER),
        evidence="logits",
        checkpoint_edit=set_config(residual_multiplier=1.0),
    ),
    Case(
        "attention-cap-dropped",
        "https://github.com/vllm-project/vllm-metal/issues/665",
        "gemma2",
        Truth("graph", "attention scores are not soft-capped", ("config-field",), EVERY_LAYER, ("self_attn",)),
        checkpoint_edit=set_config(attn_logit_softcapping=None),
    ),
    Case(
        "logit-cap-dropped",
        "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4645",
        "gemma2",
        Truth("graph", "the logits are not soft-capped", ("config-field",), (), ("lm_head",)),
        evidence="logits",
        checkpoint_edit=set_config(final_logit_softcapping=None),
    ),
    Case(
        "kv-heads-tiled",
        "https://github.com/ekzhang/jax-js/pull/180",
        "llama",
        Truth(
            "graph",
            "cache heads are tiled over the query heads, not repeated",
            ("head-grouping", "weights-differ"),
            EVERY_LAYER,
            ("self_attn",),
        ),
        evidence="logits",
        checkpoint_edit=checkpoint_edits.tile_kv_heads,
    ),
    Case(
        "gate-and-up-swapped",
        "https://github.com/ml-explore/mlx-lm/pull/767",
        "phi3",
        Truth("graph", "SiLU is applied to the up half", ("activation", "weights-differ"), EVERY_LAYER, ("mlp",)),
        evidence="logits",
        checkpoint_edit=checkpoint_edits.swap_gate_and_up,
    ),
    Case(
        "smoothing-in-wrong-norm",
        "https://github.com/mlx-node/mlx-node/pull/87",
        "gemma3_text",
        Truth(
            "graph",
            "the MLP's AWQ scales are undone in the norm after attention",
            ("weights-differ",),
            EVERY_LAYER,
            ("post_attention_layernorm", "gate_proj", "up_proj"),
        ),
        checkpoint_edit=checkpoint_edits.smooth_into_wrong_norm,
    ),
    Case(
        "decode-skips-qk-norm",
        "https://github.com/paiml/aprender/pull/2085",
        "qwen3",
        Truth("graph", "only the token graphs lack two norms", ("missing-norm",), EVERY_LAYER, ("q_norm", "k_norm")),
        graph_edit=graph_edits.skip_qk_norm_in_decode,
    ),
    Case(
        "rope-applied-twice",
        "https://github.com/NVIDIA/TensorRT-LLM/pull/4040",
        "qwen3",
        Truth("graph", "q and k turn twice, which doubles every angle", ("rope-scaling",), EVERY_LAYER, ("self_attn",)),
        evidence="logits",
        graph_edit=graph_edits.rotate_twice,
    ),
    Case(
        "epsilon-after-root",
        "https://github.com/EleutherAI/gpt-neox/pull/1345",
        "llama",
        Truth("graph", "epsilon is added to the RMS, not to its square", ("norm-epsilon",), EVERY_LAYER, ("norm",)),
        graph_edit=graph_edits.add_epsilon_after_root,
    ),
    Case(
        "zero-points-off-by-one",
        "https://github.com/vllm-project/vllm/pull/38966",
        "qwen3",
        Truth(
            "graph",
            "every 4-bit weight is one step too low",
            ("weights-differ", "encoding-mismatch"),
            EVERY_LAYER,
            ("_proj",),
        ),
        precision="w4a16",
        graph_edit=graph_edits.raise_zero_points,
    ),
    Case(
        "nibbles-in-other-order",
        "https://github.com/kekzl/imp/pull/567",
        "qwen3",
        Truth("graph", "two matrices are unpacked in the wrong order", ("weights-differ",), (3, 4), ("down_proj",)),
        precision="w4a16",
        graph_edit=graph_edits.misread_nibble_order,
    ),
    Case(
        "weights-file-truncated",
        "https://github.com/osaurus-ai/vmlx-swift/pull/217",
        "llama",
        Truth("graph", "the last 40% of one matrix reads as zeros", ("weights-differ",), (2,), ("up_proj",)),
        precision="w8a16",
        graph_edit=graph_edits.zero_end_of_matrix,
    ),
]

_URLS = {case.name: case.url for case in HOST_FAULTS + GRAPH_FAULTS}

# Each does rightly, in an unusual way, what the report of its faulty twin is about.
TWINS = [
    Case(
        "smoothing-in-right-norm",
        _URLS["smoothing-in-wrong-norm"],
        "gemma3_text",
        checkpoint_edit=checkpoint_edits.smooth_into_right_norm,
    ),
    Case(
        "heads-reversed",
        _URLS["kv-heads-tiled"],
        "llama",
        evidence="logits",
        checkpoint_edit=checkpoint_edits.reverse_heads,
    ),
    Case(
        "dirty-cache-backwards",
        _URLS["head-loses-rows"],
        "llama",
        precision="w8a16",
        host=hosts.FillsDirtyCacheBackwards,
    ),
    Case("left-padding", _URLS["chunks-counted-twice"], "qwen3", precision="w4a16", host=hosts.PadsOnTheLeft),
    Case("tail-fed-singly", _URLS["padding-evicts-window"], "gemma2", evidence="logits", host=hosts.FeedsTailSingly),
    Case("cache-not-cleared", _URLS["slot-skipped"], "qwen2", host=hosts.ReusesUnclearedCache),
]

# Not scored: these show that the host, its dumps and the runner work.
CONTROLS = [Case("plain", None, "qwen3"), Case("plain-logits", None, "qwen3", evidence="logits")]

CASES = HOST_FAULTS + GRAPH_FAULTS + TWINS
