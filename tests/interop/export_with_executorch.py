"""python export_with_executorch.py CHECKPOINT OUT RECIPE SHARDS CHUNK CONTEXT [shared]

A Llama through ExecuTorch's own script for Qualcomm's NPU. `w4` is its recipe for a small story model, and `blocks`
that for Llama 3.2 1B. The script has dropped R1 and R2, and with its R3 the compiler here cannot create a convolution.
Only the conversion to Meta's names is ours, since the script's needs torchtune.
LD_LIBRARY_PATH must be the folder of onnxruntime_qnn.
"""

import json
import os
import re
import sys
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import safetensors.torch
import torch
import transformers

META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


class Unused(MetaPathFinder, Loader):
    """Stands in for packages that the script imports, and does not call on this way through it."""

    def find_spec(self, name, *_):
        is_unused = name.split(".")[0] in ("torchtune", "lm_eval", "datasets", "torchvision", "soundfile", "pydot")
        return ModuleSpec(name, self, is_package=True) if is_unused else None

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=[], TemplateLM=object, HFLM=object)

    def exec_module(self, module):
        pass


def write_in_metas_form(checkpoint, out):
    config, weights = transformers.AutoConfig.from_pretrained(checkpoint), {}
    for name, values in safetensors.torch.load_file(checkpoint / "model.safetensors").items():
        for pattern, replacement in META_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(("wq.weight", "wk.weight")):  # Meta pairs neighbouring channels
            values = values.view(-1, 2, config.head_dim // 2, values.shape[1]).transpose(1, 2).reshape(values.shape)
        weights[name] = values.float()
    weights.setdefault("output.weight", weights["tok_embeddings.weight"])
    torch.save(weights, out / "weights.pth")
    sizes = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "head_dim": config.head_dim,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
    }
    (out / "params.json").write_text(json.dumps(sizes))


def write_calibration(checkpoint, out, context):
    tokenizer, random = transformers.AutoTokenizer.from_pretrained(checkpoint), torch.Generator().manual_seed(0)
    if len(tokenizer) < 1000:
        words = [tokenizer.decode(id) for id in range(5, len(tokenizer)) if tokenizer.decode(id).isascii()]
        picks = torch.randint(len(words), (8, context // 2), generator=random)
        texts = ["".join(words[pick] for pick in row) for row in picks]
    else:
        texts = (Path(__file__).parents[2] / "graph_split/quantizing/recipe.txt").read_text().split("\n\n")[:8]
    samples = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    (out / "calibration.json").write_text(json.dumps(samples))


def export(checkpoint, out, recipe, shards, chunk, context, shared=None):
    checkpoint, out = Path(checkpoint), Path(out)
    (scratch := out / "scratch").mkdir(parents=True)
    write_in_metas_form(checkpoint, scratch)
    write_calibration(checkpoint, scratch, int(context))
    (scratch / "lib").mkdir()  # with no SDK to point at, the package would download one
    (scratch / "lib/x86_64-linux-clang").symlink_to(os.environ["LD_LIBRARY_PATH"])
    os.environ["QNN_SDK_ROOT"] = str(scratch)
    sys.meta_path.append(Unused())
    from executorch.backends.qualcomm._passes import ResolveDebugHandle
    from executorch.examples.qualcomm.oss_scripts import llama as models
    from executorch.examples.qualcomm.oss_scripts.llama import llama as script
    from executorch.examples.qualcomm.oss_scripts.llama.wrappers.llm_wrappers import TextDecoder

    @dataclass(init=False, frozen=True)
    class Model(type(models.SUPPORTED_LLM_MODELS["smollm2_135m"])):
        repo_id: str = str(checkpoint)
        num_sharding = int(shards)
        r3 = False
        quant_recipe = models.Llama3_1BQuantRecipe if recipe == "blocks" else models.LlamaStories110MQuantRecipe

    def with_the_last_pass_last(decoder, *arguments, **options):
        """With several shards the script's own order of passes breaks its own assertion."""
        as_written(decoder, *arguments, **options)
        decoder.dep_table[ResolveDebugHandle] = [each for each in decoder.passes_job if each is not ResolveDebugHandle]

    as_written, TextDecoder.__init__ = TextDecoder.__init__, with_the_last_pass_last
    models.SUPPORTED_LLM_MODELS["smollm2_135m"] = Model()
    sys.argv[1:] = [
        *("--decoder_model", "smollm2_135m", "--soc_model", "SM8650", "--model_mode", "hybrid", "--compile_only"),
        *("--checkpoint", str(scratch / "weights.pth"), "--params", str(scratch / "params.json")),
        *("--calib_samples", str(scratch / "calibration.json"), "--prompt", "Hello"),
        *("--prefill_ar_len", chunk, "--max_seq_len", context, "--artifact", str(out), "--build_folder", str(scratch)),
        *([] if shared else ["--enable_x86_64"]),
    ]
    script.main()


export(*sys.argv[1:])
