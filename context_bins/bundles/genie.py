"""Genie's configuration files."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, Field, NonNegativeInt, PositiveFloat, model_validator

from context_bins.bundles.socs import Soc
from context_bins.contract.tables import TableFile, TableRole
from context_bins.contract.tensors import Encoding
from context_bins.findings import Finding
from context_bins.model.config import GENIE_ROOTS, is_genie_config
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings, id_list
from context_bins.system.files import read_json, validate, write_json
from context_bins.system.words import listed

GENIE_CONFIG = "genie_config.json"
HTP_CONFIG = "htp_backend_ext_config.json"

_HTP = ("engine", "backend", "QnnHtp")
_ROPE = ("engine", "model", "positional-encoding")
_PATH_KEYS = ("ctx-bins", "path", "extensions", "lut-path", "forecast-prefix-name", "bin-sections")
_LUT_TYPES: dict[str, Any] = {"float32": "float32", "float16": "float16", "ufixed8": "uint8", "ufixed16": "uint16"}
_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("factor", "original_max_position_embeddings", "short_factor", "long_factor"),
}
GENIE_ROPE_TYPES = ("default", *_SCALING_KEYS)


def _at(*paths: tuple[str, ...]) -> Any:
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*path) for path in paths)))


class _Lut(BaseModel):
    path: str | None = _at(("lut-path",))
    datatype: Literal["float32", "float16", "ufixed8", "ufixed16"] = "float32"
    scale: PositiveFloat | None = _at(("quant-param", "scale"))
    offset: int | None = _at(("quant-param", "offset"))

    def file(self, role: TableRole) -> TableFile:
        encoding = Encoding(self.scale, -(self.offset or 0)) if self.scale and "fixed" in self.datatype else None
        return TableFile(role, self.path or "", _LUT_TYPES[self.datatype], encoding)


class Sampler(BaseModel):
    greedy: bool = False  # Genie takes this key, and ignores it
    temp: float = 1.0
    top_k: int = Field(0, alias="top-k")
    penalty: dict[str, Any] | None = Field(None, alias="token-penalty")

    @property
    def reach(self) -> int | None:
        """How many of the best tokens it chooses among. None for any."""
        if self.penalty:
            return None
        return 1 if self.temp <= 0 else max(self.top_k, 0) or None


class Dialog(BaseModel):
    size: int | None = _at(("context", "size"))
    vocabulary: int | None = _at(("context", "n-vocab"))
    bos: int | None = _at(("context", "bos-token"))
    eos: int | list[int] | None = _at(("context", "eos-token"))
    eot: int | list[int] | None = _at(("context", "eot-token"))
    pad: int | None = _at(("context", "pad-token"))
    head_size: int | None = _at((*_HTP, "kv-dim"))
    rope_pairs: int | None = _at((*_ROPE, "rope-dim"), (*_HTP, "pos-id-dim"))
    theta: float | None = _at((*_ROPE, "rope-theta"), (*_HTP, "rope-theta"))
    encoding: dict[str, Any] | None = _at(_ROPE)
    files: list[str] | None = _at(("engine", "model", "binary", "ctx-bins"))
    scaling: dict[str, Any] | None = _at((*_ROPE, "rope-scaling"))
    sampler: Sampler | None = None
    embedding: _Lut | None = None
    per_layer: _Lut | None = _at(("perlayer-embedding",))
    forecast_rows: NonNegativeInt | None = _at(("ssd-q1", "forecast-prefix"))  # in the cache, before the first token
    engine: Any = None
    backend: str | None = _at(("engine", "backend", "type"))
    sliding: dict[str, Any] | None = _at(("engine", "model", "local-positional-encoding"))

    @model_validator(mode="before")
    @classmethod
    def _with_one_encoding_each(cls, data: Any) -> Any:
        """With several cache groups, `positional-encoding` lists one for each."""
        with suppress(KeyError, TypeError):
            model = data["engine"]["model"]
            if isinstance(encodings := model[_ROPE[-1]], list):
                by_group = {"prefix" in each: each for each in encodings}
                model = model | {_ROPE[-1]: by_group.get(False), "local-positional-encoding": by_group.get(True)}
                return data | {"engine": data["engine"] | {"model": model}}
        return data

    @property
    def is_one_htp_engine(self) -> bool:
        """Or else its keys are not those that are read here."""
        return not isinstance(self.engine, list) and self.backend in (None, "QnnHtp")

    @property
    def tables(self) -> tuple[TableFile, ...]:
        sections: dict[TableRole, _Lut | None] = {"embedding": self.embedding, "per-layer embedding": self.per_layer}
        return tuple(section.file(role) for role, section in sections.items() if section and section.path)


class _File(BaseModel):
    dialog: Dialog = Field(validation_alias=AliasChoices(*GENIE_ROOTS))


@dataclass(frozen=True)
class GenieConfig:
    path: Path
    dialog: Dialog
    settings: Settings
    root: str = "dialog"  # the section that holds it all

    @property
    def keys(self) -> dict[str, str]:
        """Where each setting is. Older configs keep RoPE with the backend."""
        htp, rope = ".".join((self.root, *_HTP)), ".".join((self.root, *_ROPE))
        return {
            "context size": f"{self.root}.context.size",
            **{key: f"{self.root}.context.{key}" for key in ("n-vocab", "bos-token", "eos-token")},
            "kv-dim": f"{htp}.kv-dim",
            "ctx-bins": f"{self.root}.engine.model.binary.ctx-bins",
            "rope-dim (or pos-id-dim)": f"{rope}.rope-dim" if self.dialog.encoding else f"{htp}.pos-id-dim",
            "rope-theta": f"{rope if self.dialog.encoding else htp}.rope-theta",
            "rope-scaling": f"{rope}.rope-scaling",
        }

    @property
    def reach(self) -> int | None:
        return self.dialog.sampler.reach if self.dialog.sampler else None

    def section(self, renamed: Callable[[str], str]) -> dict[str, Any]:
        """All that its root holds, with each name of a file or folder changed."""

        def changed(value: Any, key: str) -> Any:
            if isinstance(value, dict):
                return {name: changed(each, name) for name, each in value.items()}
            if isinstance(value, list):
                return [changed(each, key) for each in value]
            return renamed(value) if key in _PATH_KEYS and isinstance(value, str) and value else value

        return dict(changed(read_json(self.path, dict[str, Any])[self.root], self.root))

    def locate(self, named: str) -> Path | None:
        """In the config's own folder. Its paths are often the phone's."""
        folder, path = self.path.parent, PureWindowsPath(named)  # which reads either kind of slash
        within = [] if path.anchor or ".." in path.parts else [folder.joinpath(*path.parts)]
        is_a_name = path.name not in ("", "..")
        return next((each for each in (*within, folder / path.name) if is_a_name and each.exists()), None)

    def files(self) -> list[Path]:
        """Those that it names and that are there. A folder stands for all in it."""
        named: list[str] = []

        def noted(name: str) -> str:
            named.append(name)
            return name

        self.section(noted)
        paths = filter(None, map(self.locate, named))
        return [each for path in paths for each in (path, *sorted(path.rglob("*"))) if each.is_file()]

    def keys_for(self, rope: Rope, pairs: int) -> dict[str, Any]:
        """The changes that give it this RoPE. None removes a key."""
        keys, scaling = self.keys, scaling_keys(rope)
        if scaling and not self.dialog.encoding:
            older = dict.fromkeys((keys["rope-theta"], keys["rope-dim (or pos-id-dim)"]))
            return older | {".".join((self.root, *_ROPE)): _positional_encoding(rope, pairs)}
        theta = int(rope.rope_theta) if rope.rope_theta % 1 == 0 else rope.rope_theta
        has_that_scaling = scaling_keys(self.settings.rope or Rope()) == scaling
        changes: dict[str, Any] = {} if self.dialog.theta == theta else {keys["rope-theta"]: theta}
        return changes | ({} if has_that_scaling else {keys["rope-scaling"]: scaling})

    def in_words(self, changes: Mapping[str, Any]) -> str:
        steps = [
            f"remove `{key}`" if new is None else f"set `{key}` to {json.dumps(new)}" for key, new in changes.items()
        ]
        return f"In {self.path.name}, {listed(steps)}."


def scaling_keys(rope: Rope) -> dict[str, Any] | None:
    """The value of `rope-scaling`. None for no scaling, and for a type that Genie lacks."""
    keys = _SCALING_KEYS.get(rope.rope_type)
    return {key.replace("_", "-"): asdict(rope)[key] for key in ("rope_type", *keys)} if keys else None


@dataclass(frozen=True)
class GenieConfigs:
    """Those of a folder. AI Hub ships one for a dialog, and one for a pipeline."""

    own: tuple[GenieConfig, ...]  # the one that is run comes first
    foreign: tuple[GenieConfig, ...]  # for other binaries, or not for one engine on the HTP

    def behind(self, finding: Finding) -> list[GenieConfig]:
        """The one that it was found in, or else all."""
        return [each for each in self.own if finding.values.get("config_file") in (None, each.path.name)]


def find_genie_configs(folder: Path) -> GenieConfigs:
    paths = sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))
    found = [read_genie_config(path) for path in paths if path.name.lower() == GENIE_CONFIG or is_genie_config(path)]
    found.sort(key=lambda each: (each.root != "dialog", each.path.name.lower() != GENIE_CONFIG))
    own = [each for each in found if each.dialog.is_one_htp_engine]
    if with_binaries := [each for each in own if any(map(each.locate, each.dialog.files or ()))]:
        own = [each for each in own if each in with_binaries or not each.dialog.files]
    return GenieConfigs(tuple(own), tuple(each for each in found if each not in own))


def find_genie_config(folder: Path) -> GenieConfig | None:
    """The one that is run, and that gives the bundle its settings."""
    return next(iter(find_genie_configs(folder).own), None)


def read_genie_config(path: Path) -> GenieConfig:
    keys = read_json(path, dict[str, Any])
    dialog = validate(keys, _File, path).dialog
    sliding = dialog.sliding
    settings = Settings(
        rope=_rope(dialog.theta, dialog.scaling, path),
        sliding_rope=_rope(sliding.get("rope-theta"), sliding.get("rope-scaling"), path) if sliding else None,
        stop_ids=tuple(id_list(dialog.eos) + id_list(dialog.eot)) or None,
        bos_id=next(iter(id_list(dialog.bos)), None),
        pad_id=next(iter(id_list(dialog.pad)), None),
        context=dialog.size,
        tables=dialog.tables or None,
    )
    return GenieConfig(path, dialog, settings, "dialog" if "dialog" in keys else "text-generator")


def _rope(theta: float | None, scaling: Any, path: Path) -> Rope:
    keys = {key.replace("-", "_"): value for key, value in validate(scaling or {}, dict[str, Any], path).items()}
    share = keys.get("partial_rotary_factor", 1.0) if keys.get("rope_type") == "proportional" else 1.0
    return validate(keys | {"rope_theta": theta or 10000, "turning_share": share}, Rope, path)  # Genie's default base


@dataclass(frozen=True)
class GenieSizes:
    context: int
    vocabulary: int
    head_size: int
    rope_pairs: int


def write_genie_config(folder: Path, files: list[str], sizes: GenieSizes, settings: Settings, soc: Soc) -> None:
    """Greedy, and adding no BOS, since a chat template writes its own."""
    context = {
        "size": sizes.context,
        "n-vocab": sizes.vocabulary,
        "bos-token": -1,
        "eos-token": list(settings.stop_ids or [-1]),
    }
    htp = {"use-mmap": True, "spill-fill-bufsize": 0, "mmap-budget": 0, "poll": True, "cpu-mask": "0xe0"}
    backend = {
        "type": "QnnHtp",
        "QnnHtp": _v1(htp | {"kv-dim": sizes.head_size, "allow-async-init": False}),
        "extensions": HTP_CONFIG,
    }
    model = {"type": "binary", "binary": _v1({"ctx-bins": files})}
    if settings.rope and sizes.rope_pairs:
        model["positional-encoding"] = _positional_encoding(settings.rope, sizes.rope_pairs)
    dialog = {
        "type": "basic",
        "context": _v1(context),
        "sampler": _v1({"seed": 42, "temp": 0.0, "top-k": 1, "top-p": 1.0, "greedy": True}),
        "tokenizer": _v1({"path": "tokenizer.json"}),
        "engine": _v1({"n-threads": 3, "backend": _v1(backend), "model": _v1(model)}),
    }
    write_json(folder / GENIE_CONFIG, {"dialog": _v1(dialog)})
    core = {"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}
    device = {"soc_model": soc.model, "dsp_arch": f"v{soc.hexagon}", "cores": [core]}
    write_json(folder / HTP_CONFIG, {"devices": [device], "memory": {"mem_type": "shared_buffer"}})


def _v1(section: dict[str, Any]) -> dict[str, Any]:
    return {"version": 1} | section


def _positional_encoding(rope: Rope, pairs: int) -> dict[str, Any]:
    encoding: dict[str, Any] = {"type": "rope", "rope-dim": pairs, "rope-theta": rope.rope_theta}
    if scaling := scaling_keys(rope):
        encoding["rope-scaling"] = scaling
    return encoding
