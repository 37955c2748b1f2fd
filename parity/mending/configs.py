"""Settings that a host takes from the bundle: Genie's config, and our own bundle.json."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_ROPE_TYPES, GenieConfig, find_genie_config
from context_bins.bundles.manifest import MANIFEST
from context_bins.editing.json_files import set_keys
from context_bins.editing.workspace import CannotEdit
from context_bins.findings import Finding
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings, id_list, model_settings
from parity.mending.remedies import Fits, mends
from parity.mending.working_copy import WorkingCopy


def _in_the_config(fits: Callable[[Finding], object]) -> Fits:
    return lambda finding, bundle: fits(finding) and find_genie_config(bundle.folder)


def _is_rope(finding: Finding) -> bool:
    return finding.origin == "host" and finding.cause in ("rope-theta", "rope-scaling")


def _model(bundle: Bundle) -> Settings:
    return model_settings(bundle.checkpoint().folder)


def _set(copy: WorkingCopy, keys: Callable[[GenieConfig], dict[str, Any]]) -> None:
    if genie := find_genie_config(copy.folder):
        set_keys(copy.workspace, genie.path, keys(genie))


@mends(_in_the_config(lambda finding: "config" in finding.values), "In Genie's config, set {config}.")
def stated_keys(finding: Finding, copy: WorkingCopy) -> None:
    _set(copy, lambda _: dict(finding.values["config"]))


@mends(_in_the_config(_is_rope), "Give Genie's config the model's RoPE theta and scaling.")
def genie_rope(_: Finding, copy: WorkingCopy) -> None:
    rope = _model(copy.original).rope or Rope()
    if rope.rope_type not in GENIE_ROPE_TYPES:
        raise CannotEdit(f"The model has {rope.scaling_in_words}, for which Genie's config has no key.")
    pairs = next((graph.cos.shape[-1] for graph in copy.original.graphs if graph.cos), 0)
    _set(copy, lambda genie: genie.keys_for(rope, pairs))


@mends(_in_the_config(lambda finding: "bos" in finding.values), "In Genie's config, set bos-token to -1.")
def no_second_bos(_: Finding, copy: WorkingCopy) -> None:
    _set(copy, lambda genie: {genie.keys["bos-token"]: -1} if genie.settings.bos_id is not None else {})


@mends(_in_the_config(lambda finding: "stop_ids" in finding.values), "In Genie's config, add {stop_ids} to eos-token.")
def genie_stop_ids(finding: Finding, copy: WorkingCopy) -> None:
    def with_them(genie: GenieConfig) -> dict[str, Any]:
        missing = [token for token in finding.values["stop_ids"] if token not in (genie.settings.stop_ids or ())]
        return {genie.keys["eos-token"]: [*id_list(genie.dialog.eos), *missing]} if missing else {}

    _set(copy, with_them)


def _is_in_the_manifest(finding: Finding, bundle: Bundle) -> bool:
    is_of_a_setting = _is_rope(finding) or finding.cause == "stop-token"
    return is_of_a_setting and (bundle.folder / MANIFEST).exists() and bundle.options.rope_theta is None


@mends(_is_in_the_manifest, "Give bundle.json the model's RoPE and stop ids.")
def our_settings(finding: Finding, copy: WorkingCopy) -> None:
    model, own = _model(copy.original), copy.open().settings
    keys: dict[str, Any] = {}
    if _is_rope(finding) and model.rope and model.rope != own.rope:
        keys["settings.rope"] = asdict(model.rope)
    if missing := [token for token in finding.values.get("stop_ids", ()) if token not in (own.stop_ids or ())]:
        keys["settings.stop_ids"] = [*(own.stop_ids or ()), *missing]
    set_keys(copy.workspace, copy.folder / MANIFEST, keys)
