"""Chat templates of well-known families, for models that have none and for recognising a wrong one."""

from dataclasses import dataclass
from pathlib import Path

from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_text

DEFAULT_PROMPT = "What is gravity?"
DOLLY_END = "### End"
_TASK = "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the user's questions. "
)


@dataclass(frozen=True)
class Format:
    opening: str
    before_user: str
    before_assistant: str
    after_assistant: str

    def prompt(self, text: str) -> str:
        return self.opening + self.before_user + text + self.before_assistant

    @property
    def jinja(self) -> str:
        opening, before, between, after = (f"{{{{ {part!r} }}}}" for part in vars(self).values())
        return (
            f"{opening}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{{{{ m.content }}}}{after}"
            f"{{% elif m.role == 'system' %}}{{{{ m.content + '\\n\\n' }}}}"
            f"{{% else %}}{before}{{{{ m.content }}}}{between}{{% endif %}}{{% endfor %}}"
        )


FORMATS = {
    "dolly": Format(_TASK, "### Instruction:\n", "\n\n### Response:\n", f"\n\n{DOLLY_END}\n\n"),
    "vicuna": Format(_VICUNA, "USER: ", " ASSISTANT:", "</s>"),
    "vicuna-short": Format("", "USER: ", "\nASSISTANT:", "</s>\n"),
    "llama2": Format("", "[INST] ", " [/INST]", " </s>"),
    "llama3": Format(
        "<|begin_of_text|>",
        "<|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    "chatml": Format("", "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n"),
    "zephyr": Format("", "<|user|>\n", "</s>\n<|assistant|>\n", "</s>\n"),
    "phi3": Format("", "<|user|>\n", "<|end|>\n<|assistant|>\n", "<|end|>\n"),
    "phi2": Format("", "Instruct: ", "\nOutput:", "\n"),
    "gemma": Format("", "<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>\n"),
}


def named_template(name: str) -> str:
    """A built-in template, or a Jinja file."""
    if (known := name.lower().removesuffix("-v2")) in FORMATS:
        return FORMATS[known].jinja
    if not Path(name).is_file():
        raise QnnRunnerError(f"--template {name} is no file. Give a Jinja file, or one of: {', '.join(FORMATS)}.")
    return read_text(Path(name))
