"""A stand-in for AI Hub's client. It runs the real compiler and emulator, and is held to the real client's
signatures, status type and dataset format. Nothing here reaches a network."""

import functools
import inspect
import io
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import qai_hub
from qai_hub.client import CompileJob, InferenceJob, JobStatus, _determine_model_type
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
CHIPS = {"Galaxy S24": ("sm8650", 57), "Galaxy S25": ("sm8750", 69)}


def like(real):
    def decorate(method):
        @functools.wraps(method)
        def checked(*arguments, **keywords):
            inspect.signature(getattr(real, method.__name__)).bind(*arguments, **keywords)
            return method(*arguments, **keywords)

        return checked

    return decorate


CLIENT = like(qai_hub.Client)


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
    """`graphs` tells it what is inside binaries that were compiled elsewhere, which the real one reads itself."""

    def __init__(self, folder, graphs=()):
        self.folder, self.things, self.events, self.emulator = folder, {}, [], HtpBackend()
        self.config = SimpleNamespace(api_token=TOKEN, api_url=f"https://hub.invalid/{folder}")
        self.known = {sha256(graph.binary.path): [graph] for graph in graphs}
        self.on_wait, self.on_output = lambda job: None, lambda outputs, graph, device: outputs

    def keep(self, thing):
        self.things[key := f"id{len(self.things)}"] = thing
        return key

    def model(self, path, graphs=()):
        def specs(side):
            def spec(each):
                scale, zero = (each.encoding.scale, -each.encoding.zero_point) if each.encoding else (None, None)
                return TensorSpec(each.name, each.dtype, each.shape, scale, zero)

            return {graph.binary.graph_name: [*map(spec, getattr(graph, side))] for graph in graphs}

        model = SimpleNamespace(path=path, graphs=graphs, input_spec=specs("inputs"), output_spec=specs("outputs"))
        model.model_id = self.keep(model)
        return model

    @CLIENT
    def set_verbose(self, verbose):
        print("a notice on standard output")

    @CLIENT
    def get_devices(self, name):
        return [qai_hub.Device(name, "14", [f"chipset:{CHIPS[name][0]}"])] if name in CHIPS else []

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
        dataset.dataset_id = self.keep(dataset)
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

        def work():
            dlc = self.model(model.path)
            dlc.name = options.rpartition("context_enable_graphs=")[2]
            return dlc

        return Job(self, "compile", work)

    @CLIENT
    def submit_link_job(self, models, device):
        def work():
            shard, _, shards = models[0].name.split("_")[-3:]
            graphs = [roles.infer_graph(open_onnx(model.path)[0], int(shard)) for model in models]
            out = self.folder / f"linked{len(self.things)}.bin"
            built = compile_graphs(graphs, int(shards), out, CHIPS[device.name][1], 600)
            return self.model(
                out, [replace(b.apply(g), binary=Binary(out, b.name)) for g, b in zip(graphs, built, strict=True)]
            )

        return Job(self, "link", work)

    @CLIENT
    def submit_inference_job(self, model, device, inputs, options, profile):
        [graph] = model.graphs
        assert list(inputs.entries) == [spec.name for spec in graph.inputs], "the keys must be in the model's order"

        def work():
            samples = (
                dict(zip(inputs.entries, arrays, strict=True)) for arrays in zip(*inputs.entries.values(), strict=True)
            )
            results = [run_alone(self.emulator, graph, sample) for sample in samples]
            return {spec.name: [result[spec.name] for result in results] for spec in graph.outputs}

        job = Job(self, "inference", work)
        job.graph, job.device = graph, device.name
        return job
