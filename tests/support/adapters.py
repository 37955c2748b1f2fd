"""Adapters that the real peft makes, and what it computes with them."""

import warnings

import peft
import torch
import transformers


def fresh_model(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def save_adapter(model, out, kind="LORA", size=0.1, **options):
    """Every trainable parameter is moved, as by training."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**options))
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.data += size * torch.randn_like(parameter)
        adapted.save_pretrained(out)
    return out


def loaded_by_peft(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(fresh_model(base), adapter).requires_grad_(False)
