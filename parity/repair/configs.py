"""Settings that a host takes from the bundle: Genie's config, and our own bundle.json."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_ROPE_TYPES, GenieConfig, find_genie_configs
from context_bins.bundles.manifest import MANIFEST, read_manifest
from context_bins.editing.json_files import set_keys
from context_bins.findings import Finding
from context_bins.inspection.config_fields import against_the_model
from context_bins.model.config import model_config_in
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings, id_list, model_settings
from context_bins.system.words import listed
from parity.repair.remedies import Fits, mends
from parity.repair.working_copy import WorkingCopy


def _in_the_config(fits: Callable[[Finding, GenieConfig, Bundle], object]) -> Fits:
    return lambda finding, bundle: any(
        fits(finding, genie, bundle) for genie in find_genie_configs(bundle.folder).behind(finding)
    )


def _is_rope(finding: Finding) -> bool:
    return finding.origin == "host" and finding.cause in ("rope-theta", "rope-scaling")


def _has_another_rope(finding: Finding, genie: GenieConfig, bundle: Bundle) -> bool:
    """And Genie's config has keys for the model's."""
    rope = _model(bundle).rope or Rope()
    return _is_rope(finding) and rope.rope_type in GENIE_ROPE_TYPES and genie.settings.rope != rope


def _missing_stop_ids(finding: Finding, settings: Settings) -> list[int]:
    return [token for token in finding.values.get("stop_ids", ()) if token not in (settings.stop_ids or ())]


def _model(bundle: Bundle) -> Settings:
    return model_settings(bundle.checkpoint().folder)


def _set(finding: Finding, copy: WorkingCopy, keys: Callable[[GenieConfig], dict[str, Any]]) -> None:
    for genie in find_genie_configs(copy.folder).behind(finding):
        set_keys(copy.workspace, genie.path, keys(genie))


@mends(_in_the_config(lambda finding, *_: "config" in finding.values), "In Genie's config, set {config}.")
def stated_keys(finding: Finding, copy: WorkingCopy) -> None:
    _set(finding, copy, lambda _: dict(finding.values["config"]))


@mends(_in_the_config(_has_another_rope), "Give Genie's config the model's RoPE theta and scaling.")
def genie_rope(finding: Finding, copy: WorkingCopy) -> None:
    rope = _model(copy.original).rope or Rope()
    pairs = next((graph.cos.shape[-1] for graph in copy.original.graphs if graph.cos), 0)
    _set(finding, copy, lambda genie: genie.keys_for(rope, pairs))


@mends(
    _in_the_config(lambda finding, genie, _: "bos" in finding.values and genie.settings.bos_id is not None),
    "In Genie's config, set bos-token to -1.",
)
def no_second_bos(finding: Finding, copy: WorkingCopy) -> None:
    _set(finding, copy, lambda genie: {genie.keys["bos-token"]: -1})


@mends(
    _in_the_config(lambda finding, genie, _: _missing_stop_ids(finding, genie.settings)),
    "In Genie's config, add {stop_ids} to eos-token.",
)
def genie_stop_ids(finding: Finding, copy: WorkingCopy) -> None:
    def with_them(genie: GenieConfig) -> dict[str, Any]:
        missing = _missing_stop_ids(finding, genie.settings)
        return {genie.keys["eos-token"]: [*id_list(genie.dialog.eos), *missing]} if missing else {}

    _set(finding, copy, with_them)


def _manifest_keys(finding: Finding, bundle: Bundle) -> dict[str, Any]:
    """Those of bundle.json that would have to change."""
    if not (bundle.folder / MANIFEST).exists():
        return {}
    own, rope = read_manifest(bundle.folder, "nothing").settings, _model(bundle).rope
    keys: dict[str, Any] = {}
    if _is_rope(finding) and rope and rope != own.rope and bundle.options.rope_theta is None:
        keys["settings.rope"] = asdict(rope)
    if missing := _missing_stop_ids(finding, own):
        keys["settings.stop_ids"] = [*(own.stop_ids or ()), *missing]
    return keys


@mends(_manifest_keys, "Give bundle.json the model's RoPE and stop ids.")
def our_settings(finding: Finding, copy: WorkingCopy) -> None:
    set_keys(copy.workspace, copy.folder / MANIFEST, _manifest_keys(finding, copy.open()))


def take_the_models_config(copy: WorkingCopy) -> list[Finding]:
    """Once the graphs are the model's, the config.json that they were made from no longer describes them."""
    own, model = model_config_in(copy.folder), copy.original.checkpoint().folder / "config.json"
    differing = against_the_model(own, model, copy.original.graphs)[0] if own else []
    if not (own and differing):
        return []
    copy.apply(lambda: copy.workspace.write(own, model.read_bytes()))
    fields = listed([finding.values["field"] for finding in differing])
    return [Finding(f"The copy has the model's config.json, since the bundle's differed in {fields}.")]
