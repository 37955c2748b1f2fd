"""A Qwen3.5 checkpoint as static graphs, through the layer functions of qai-hub-models. Run in its environment.

Their `scan` over inner chunks is unrolled, since HTP takes no loop. And each gain becomes its product's second
operand, without which this release of the compiler fails on the gated norm.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

import onnx
import torch
import transformers

CHUNK, CONTEXT = 16, 64


def their_functions():
    """By its path: the package around it imports much that an export does not need."""
    [package] = importlib.util.find_spec("qai_hub_models").submodule_search_locations
    spec = importlib.util.spec_from_file_location("theirs", f"{package}/models/templates/qwen3_5/model_adaptations.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.scan = unrolled_scan
    return module


def unrolled_scan(step, state, sequences):
    results = []
    for parts in zip(*sequences, strict=True):
        state, result = step(state, parts)
        results.append(result)
    return state, torch.stack(results)


class Static(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.lm_head, self.theirs = model.model, model.lm_head, their_functions()
        attentions = [layer.self_attn for layer in self.model.layers if layer.block_type != "linear_attention"]
        self.by_head = torch.nn.ModuleDict(
            {str(each.layer_idx): self.theirs.SHAFullAttention(each) for each in attentions}
        )

    def forward(self, ids, mask, cos, sin, *kept):
        width, hidden, new = ids.shape[1], self.model.embed_tokens(ids), []
        is_real = ((mask[:, 0, :, -width:] == 0).float() * torch.eye(width)).sum(dim=-1)
        for layer, *own in zip(self.model.layers, kept[::2], kept[1::2], strict=True):
            normed = layer.input_layernorm(hidden)
            if layer.block_type == "linear_attention":
                mixed, *own = self.theirs.linear_attention_forward(layer.linear_attn, normed, is_real, *own)
            else:
                mixed, *own = self.by_head[str(layer.self_attn.layer_idx)](normed, mask, cos, sin, *own)
            hidden = hidden + mixed
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            new += own
        return self.lm_head(self.model.norm(hidden)), *new


def inputs_of(model, width):
    config, pairs = model.config, len(model.model.rotary_emb.inv_freq)
    shapes = {"attention_mask": (1, 1, width, CONTEXT)}
    shapes |= dict.fromkeys(("position_ids_cos", "position_ids_sin"), (1, 1, width, pairs))
    for number, layer in enumerate(model.model.layers):
        if mixer := getattr(layer, "linear_attn", None):
            shapes[f"conv_state_{number}_in"] = (1, mixer.conv_dim, mixer.conv_kernel_size)
            shapes[f"recurrent_state_{number}_in"] = (1, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)
        else:
            shapes[f"past_key_{number}_in"] = (config.num_key_value_heads, 1, config.head_dim, CONTEXT - width)
            shapes[f"past_value_{number}_in"] = (config.num_key_value_heads, 1, CONTEXT - width, config.head_dim)
    ids = {"input_ids": torch.zeros(1, width, dtype=torch.int32)}
    return ids | {name: torch.zeros(shape) for name, shape in shapes.items()}


def with_gains_last(model):
    for node in (node for node in model.graph.node if node.op_type == "Mul" and node.input[0].endswith("norm.weight")):
        node.input.reverse()
    return model


def main(checkpoint, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
    out.mkdir()
    for role, width in (("prompt", CHUNK), ("token", 1)):
        inputs, path = inputs_of(model, width), out / f"{role}_ar{width}_cl{CONTEXT}_1_of_1.onnx"
        outputs = ["logits", *(name.removesuffix("_in") + "_out" for name in inputs if name.endswith("_in"))]
        names = {"input_names": list(inputs), "output_names": outputs}
        torch.onnx.export(Static(model), tuple(inputs.values()), path, dynamo=True, external_data=False, **names)
        onnx.save(with_gains_last(onnx.load(path)), path)
    for file in checkpoint.glob("*.json"):
        shutil.copy(file, out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
