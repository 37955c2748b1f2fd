"""metadata.json as qai-hub-models writes it, for the linked files that a bundle.json describes."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from qai_hub.public_rest_api import TensorSpec
from qai_hub_models import Precision, TargetRuntime
from qai_hub_models.configs.model_metadata import ModelFileMetadata, ModelMetadata
from qai_hub_models.configs.tool_versions import ToolVersions

manifest, out = map(Path, sys.argv[1:])
models = defaultdict(lambda: SimpleNamespace(input_spec={}, output_spec={}))
for graph in json.loads(manifest.read_text())["graphs"]:
    for side in ("input", "output"):
        specs = [TensorSpec(each["name"], each["dtype"], tuple(each["shape"])) for each in graph[f"{side}s"]]
        getattr(models[graph["file"]], f"{side}_spec")[graph["name"]] = specs
metadata = ModelMetadata(
    runtime=TargetRuntime.GENIE,
    precision=Precision.float,
    tool_versions=ToolVersions(),
    model_files={file: ModelFileMetadata.from_hub_model(model) for file, model in models.items()},
)
metadata.to_json(out)
