"""Merged weights equal what `PeftModel.from_pretrained` computes, or the adapter is refused by name."""

import json
import weakref

import peft
import pytest
import safetensors.torch
import torch
from peft.tuners.lora import layer as lora

from context_bins.decoder.weights import Weights, whole_model
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import find_checkpoint, model_ref
from tests.support.adapters import fresh_model, loaded_by_peft, save_adapter
from tests.support.every_type import make_tiny
from tests.support.models import VOCABULARY

IDS = torch.tensor([[1, 3, 4, 200, 17, 99, 250]])
TIED, BIASED, TARGETS = "llama3", "llama-biased", {"target_modules": ["q_proj", "down_proj"]}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def merged_model(base, adapter):
    return whole_model(find_checkpoint(model_ref(base, adapter)), torch.float32)


def assert_equals_peft(base, adapter):
    wanted = loaded_by_peft(base, adapter)(input_ids=IDS).logits
    assert (fresh_model(base)(IDS).logits - wanted).abs().max() > 0.01
    torch.testing.assert_close(merged_model(base, adapter)(IDS).logits, wanted, atol=1e-4, rtol=0)


def refusal(base, adapter):
    with pytest.raises(QnnRunnerError) as raised:
        merged_model(base, adapter)
    return str(raised.value).replace(str(adapter), "")


@pytest.fixture
def adapter_for(tmp_path):
    return lambda base, kind="LORA", **options: save_adapter(fresh_model(base), tmp_path, kind, **TARGETS | options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (TIED, {"trainable_token_indices": [3, 200]}),
        (TIED, {"init_lora_weights": "pissa"}),
        (TIED, {"init_lora_weights": "olora"}),
        (TIED, {"target_modules": ["embed_tokens"]}),
        (BIASED, {"lora_bias": True, "bias": "all"}),
        slow("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [200]}}),
        slow("llama", {"modules_to_save": ["layers.0.mlp"]}),
        slow("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}, "layers_to_transform": [1]}),
        slow("gemma3", {"trainable_token_indices": [3]}),
        slow("gemma3", {"target_modules": ["embed_tokens"], "use_dora": True}),
        slow(TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        slow(TIED, {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}),
        slow(TIED, {"modules_to_save": ["embed_tokens"]}),
        slow(TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        slow(TIED, {"modules_to_save": ["lm_head", "norm"]}),
        slow(TIED, {"target_parameters": ["up_proj.weight"]}),
        slow(TIED, {"init_lora_weights": "mica"}),
    ],
    ids=str,
)
def test_an_option_of_lora_equals_peft(checkpoint, adapter_for, model, options):
    assert_equals_peft(checkpoint(model), adapter_for(checkpoint(model), **options))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lora_bias": True}, "has no bias"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "model.layers"),
        ({"alora_invocation_tokens": [3, 4], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ({"init_lora_weights": "pissa_niter_2"}, "another model each time"),
    ],
    ids=str,
)
def test_an_option_that_no_weights_can_hold_is_named(checkpoint, adapter_for, options, reason):
    message = refusal(checkpoint(), adapter_for(checkpoint(), **options))
    assert f"{next(iter(options))}=" in message
    assert reason in message


NEEDS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["norm"]},
    "MISS": {"r": 8},
    "PSOFT": {"r": 4},
    "ROAD": {"group_size": 16},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 200]},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 50},
}
NOT_MADE = {"ADAMSS", "XLORA"}  # one needs scikit-learn, and the other adapters to mix
REFUSED = {"ADAPTION_PROMPT", "BEFT", "FROD", "LILY", "POLY", "SHADOW"}
KINDS = sorted({kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - NOT_MADE)


@pytest.mark.parametrize("kind", [kind if kind in ("IA3", "FROD", "PROMPT_TUNING") else slow(kind) for kind in KINDS])
def test_every_kind_of_adapter(checkpoint, tmp_path, kind):
    is_a_prompt = issubclass(peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind], peft.PromptLearningConfig)
    options = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"} if is_a_prompt else TARGETS | NEEDS.get(kind, {})
    adapter = save_adapter(fresh_model(checkpoint()), tmp_path, kind, **options)
    if is_a_prompt or kind in REFUSED:
        assert kind in refusal(checkpoint(), adapter)
    else:
        assert_equals_peft(checkpoint(), adapter)


@pytest.mark.slow
def test_an_adapter_on_experts(tmp_path):
    model = make_tiny("qwen3_moe", tmp_path / "base")
    save_adapter(model, tmp_path / "adapter", target_modules=["o_proj"], target_parameters=["experts.down_proj"])
    assert_equals_peft(tmp_path / "base", tmp_path / "adapter")


def test_a_mixture_is_refused_before_it_loads_what_it_names(checkpoint, adapter_for):
    adapter = adapter_for(checkpoint())
    keys = {"peft_type": "XLORA", "hidden_size": 64, "adapters": {"0": str(adapter / "missing")}}
    (adapter / "adapter_config.json").write_text(json.dumps(keys))
    assert "acts on more than the weights" in refusal(checkpoint(), adapter)


@pytest.mark.parametrize("method", ["forward", "merge"])
def test_an_option_that_merging_drops_is_refused(checkpoint, adapter_for, monkeypatch, method):
    """As if peft had got one that only one of the two knows, and which is worth 2%."""
    adapter, plain = adapter_for(checkpoint()), getattr(lora.Linear, method)

    def with_the_option(self, *given, **keywords):
        monkeypatch.setitem(self.scaling, "default", 1.02)
        return plain(self, *given, **keywords)

    monkeypatch.setattr(lora.Linear, method, with_the_option)
    assert "other logits" in refusal(checkpoint(), adapter)


def test_one_token_that_merging_drops_is_refused(checkpoint, adapter_for, monkeypatch):
    adapter = adapter_for(checkpoint(), trainable_token_indices=[377])
    monkeypatch.setattr(peft.tuners.trainable_tokens.TrainableTokensLayer, "merge", lambda *_, **__: None)
    assert "trainable_token_indices=[377]" in refusal(checkpoint(), adapter)


@pytest.mark.parametrize("value", [None, 2])
def test_a_key_that_peft_would_ignore(checkpoint, adapter_for, value):
    adapter = adapter_for(checkpoint())
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"of_tomorrow": value}))
    if value:
        assert "`of_tomorrow`" in refusal(checkpoint(), adapter)
    else:
        assert_equals_peft(checkpoint(), adapter)


@pytest.mark.parametrize(("damage", "words"), [("cut", "adapter_model"), ("short", "missing"), ("NaN", "NaN")])
def test_damaged_weights_are_refused_after_sound_ones_passed(checkpoint, adapter_for, damage, words):
    adapter = adapter_for(checkpoint())
    merged_model(checkpoint(), adapter)
    path = adapter / "adapter_model.safetensors"
    (name, first), *others = safetensors.torch.load(path.read_bytes()).items()
    data = safetensors.torch.save(dict(others) | ({} if damage == "short" else {name: first * torch.nan}))
    path.write_bytes(data[:-9] if damage == "cut" else data)
    assert words in refusal(checkpoint(), adapter)


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [VOCABULARY + 1]}]
)
def test_a_resized_vocabulary_gets_advice_that_works(checkpoint, tmp_path, options):
    def resized():
        model = fresh_model(checkpoint())
        model.resize_token_embeddings(VOCABULARY + 6, mean_resizing=False)
        return model

    adapter = save_adapter(resized(), tmp_path / "adapter", **TARGETS, **options)
    assert f"resize_token_embeddings({VOCABULARY + 6})" in refusal(checkpoint(), adapter)
    resized().save_pretrained(tmp_path / "resized")
    assert_equals_peft(tmp_path / "resized", adapter)


def test_a_head_that_is_stored_though_tied(checkpoint, tmp_path):
    model = fresh_model(checkpoint(TIED))
    model.config.save_pretrained(tmp_path / "base")
    state = {name: each.clone() for name, each in model.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "base/model.safetensors", {"format": "pt"})
    adapter = save_adapter(model, tmp_path / "adapter", **TARGETS, trainable_token_indices=[3, 200])
    assert_equals_peft(tmp_path / "base", adapter)


@pytest.mark.slow
def test_the_model_is_never_in_memory_whole(checkpoint, adapter_for, monkeypatch):
    """PiSSA rewrites every matrix as it is loaded."""
    base = checkpoint(num_hidden_layers=12)
    adapter = adapter_for(base, target_modules="all-linear", init_lora_weights="pissa")
    read, alive, sizes = Weights._of_the_base, [], []

    def counting(self, name):
        alive.append(weakref.ref(values := read(self, name)))
        sizes.append(sum(each().size for each in alive if each() is not None))
        return values

    monkeypatch.setattr(Weights, "_of_the_base", counting)
    model = fresh_model(base)
    weights = Weights(find_checkpoint(model_ref(base, adapter)), model)
    storages = {each.data_ptr(): each.untyped_storage().nbytes() for each in weights._adapter._wrapped.parameters()}
    assert max(sizes) < model.num_parameters() / 4
    assert sum(storages.values()) / 4 < model.num_parameters() / 3
