"""A stand-in for AI Hub's client. It runs the real compiler and emulator, and is held to the real client's
signatures, status type and dataset format. Nothing here reaches a network."""

import functools
import inspect
import io
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import onnx
import qai_hub
from qai_hub.client import CompileJob, InferenceJob, JobStatus, ModelMetadataKey, _determine_model_type
from qai_hub.public_rest_api import TensorSpec
from qai_hub.util.dataset_entries_converters import dataset_entries_to_h5, h5_to_dataset_entries

from context_bins.compiling.binaries import compile_graphs
from context_bins.contract import roles
from context_bins.contract.graphs import Binary
from context_bins.graph_files.onnx_files import open_onnx
from context_bins.system.files import sha256
from qnn_runner import HtpBackend
from qnn_runner.backends.protocol import run_alone

TOKEN = "secret-token-123"
CHIPS = {"Galaxy S24": ("sm8650", 57, 75), "Galaxy S25": ("sm8750-ac", 69, 79), "Next year's": ("sm9999-ad", 57, 75)}
DEFAULT_VERSION = "2.45"


def like(real):
    def decorate(method):
        @functools.wraps(method)
        def checked(*arguments, **keywords):
            inspect.signature(getattr(real, method.__name__)).bind(*arguments, **keywords)
            return method(*arguments, **keywords)

        return checked

    return decorate


CLIENT = like(qai_hub.Client)


def version_in(options):
    return next(iter(re.findall(r"--qairt_version (\S+)", options)), DEFAULT_VERSION)


def graph_in(options):
    return next(iter(re.findall(r"context_enable_graphs=(\S+)", options)), None)


def with_int32_inputs(path):
    model = onnx.load(path, load_external_data=False)
    for value in (each for each in model.graph.input if each.type.tensor_type.elem_type == onnx.TensorProto.INT64):
        value.type.tensor_type.elem_type = onnx.TensorProto.INT32
    path.write_bytes(model.SerializeToString())
    return path


class Job:
    def __init__(self, service, kind, work):
        self.service, self.kind, self.work, self.status = (
            service,
            kind,
            functools.cache(work),
            JobStatus(JobStatus.State.CREATED),
        )
        self.job_id = service.keep(self)
        self.url = f"https://hub.invalid/jobs/{self.job_id}/"
        service.events.append(f"submit {kind}")

    @like(InferenceJob)
    def wait(self, timeout=None):
        self.service.events.append(f"wait {self.kind}")
        problem = self.service.on_wait(self)
        self.status = JobStatus(JobStatus.State.FAILED, problem) if problem else JobStatus(JobStatus.State.SUCCESS)
        return self.status

    @like(InferenceJob)
    def get_status(self):
        return self.status

    @like(CompileJob)
    def get_target_model(self):
        return self.work()

    @like(CompileJob)
    def download_target_model(self, filename):
        return shutil.copy(self.work().path, filename)

    @like(InferenceJob)
    def download_output_data(self):
        return self.service.on_output(self.work(), self.graph, self.device)


class Service:
    """`graphs` tells it what is inside binaries that were compiled elsewhere, which the real one reads itself.
    `twins` run in place of graphs that share weights."""

    def __init__(self, folder, graphs=(), twins=None):
        self.folder, self.things, self.events, self.emulator = folder, {}, [], HtpBackend()
        self.config = SimpleNamespace(api_token=TOKEN, api_url=f"https://hub.invalid/{folder}")
        self.known, self.twins = {}, twins or {}
        for graph in graphs:
            self.known.setdefault(sha256(graph.binary.path), []).append(graph)
        self.options, self.max_bytes, self.describes_links = [], 2_000_000_000, True
        self.on_wait, self.on_output = lambda job: None, lambda outputs, graph, device: outputs

    def keep(self, thing):
        self.things[key := f"id{len(self.things)}"] = thing
        return key

    def model(self, path, graphs=(), options=""):
        def specs(side):
            def spec(each):
                scale, zero = (each.encoding.scale, -each.encoding.zero_point) if each.encoding else (None, None)
                return TensorSpec(each.name, each.dtype, each.shape, scale, zero)

            return {graph.binary.graph_name: [*map(spec, getattr(graph, side))] for graph in graphs}

        model = SimpleNamespace(path=path, graphs=graphs, input_spec=specs("inputs"), output_spec=specs("outputs"))
        model.model_id, model.metadata = self.keep(model), {ModelMetadataKey.QAIRT_SDK_VERSION: version_in(options)}
        return model

    @CLIENT
    def set_verbose(self, verbose):
        print("a notice on standard output")

    @CLIENT
    def get_devices(self, name):
        forms = "chipset:{}", "soc-model:{}", "hexagon:v{}"
        return [qai_hub.Device(name, "14", [*map(str.format, forms, CHIPS[name])])] if name in CHIPS else []

    @CLIENT
    def upload_model(self, model):
        _determine_model_type(model)  # refuses what the real one would
        self.events.append("upload model")
        (folder := self.folder / f"upload{len(self.things)}").mkdir()
        if Path(model).is_dir():
            return self.model(next(shutil.copytree(model, folder / "model").glob("*.onnx")))
        return self.model(Path(model), self.known[sha256(Path(model))])

    @CLIENT
    def upload_dataset(self, data, name):
        assert all(isinstance(arrays, list) for arrays in data.values()) and len({*map(len, data.values())}) == 1
        self.events.append("upload dataset")
        with h5py.File(io.BytesIO(), "w") as file:
            dataset = SimpleNamespace(entries=h5_to_dataset_entries(dataset_entries_to_h5(data, file)))
        dataset.dataset_id, dataset.is_expired = self.keep(dataset), lambda: False
        return dataset

    @CLIENT
    def get_model(self, model_id):
        return self.things[model_id]

    @CLIENT
    def get_dataset(self, dataset_id):
        return self.things[dataset_id]

    @CLIENT
    def get_job(self, job_id):
        return self.things[job_id]

    @CLIENT
    def submit_compile_job(self, model, device, name, input_specs, options):
        assert "--target_runtime qnn_dlc" in options and all(len(spec) == 2 for spec in input_specs.values())
        has_int64 = any(dtype == "int64" for _, dtype in input_specs.values())
        assert "--truncate_64bit_io" in options or not has_int64, "int64 inputs are not supported"
        self.options.append(("compile", options))

        def work():
            name, path = graph_in(options), with_int32_inputs(model.path) if has_int64 else model.path
            graph = roles.infer_graph(open_onnx(path)[0], int(name.split("_")[-3]))
            dlc = self.model(path, [replace(graph, binary=Binary(path, name))], options)
            dlc.name = name
            return dlc

        return Job(self, "compile", work)

    @CLIENT
    def submit_link_job(self, models, device, options):
        self.options.append(("link", options))

        def work():
            shard, _, shards = models[0].name.split("_")[-3:]
            graphs = [roles.infer_graph(open_onnx(model.path)[0], int(shard)) for model in models]
            out = self.folder / f"linked{len(self.things)}.bin"
            built = compile_graphs(graphs, int(shards), out, CHIPS[device.name][1], 600)
            linked = [replace(b.apply(g), binary=Binary(out, b.name)) for g, b in zip(graphs, built, strict=True)]
            model = self.model(out, linked, options)
            if not self.describes_links:
                model.input_spec = model.output_spec = {}
            return model

        return Job(self, "link", work)

    @CLIENT
    def submit_inference_job(self, model, device, inputs, options, profile):
        [graph] = [each for each in model.graphs if graph_in(options) in (None, each.binary.graph_name)]
        given = [(name, arrays[0].dtype.name, arrays[0].shape) for name, arrays in inputs.entries.items()]
        assert given == [(each.name, each.dtype, each.shape) for each in graph.inputs], "not the model's inputs"
        assert not inputs.is_expired(), "the dataset has expired"
        assert sum(array.nbytes for arrays in inputs.entries.values() for array in arrays) <= self.max_bytes
        compiler = graph.binary.compiler or model.metadata[ModelMetadataKey.QAIRT_SDK_VERSION]
        assert version_in(options) >= compiler[:4], "the runtime is older than the compiler"
        self.options.append(("inference", options))

        def work():
            samples = (
                dict(zip(inputs.entries, arrays, strict=True)) for arrays in zip(*inputs.entries.values(), strict=True)
            )
            results = [run_alone(self.emulator, self.twins.get(graph, graph), sample) for sample in samples]
            return {spec.name: [result[spec.name] for result in results] for spec in graph.outputs}

        job = Job(self, "inference", work)
        job.graph, job.device = graph, device.name
        return job
