"""Qualcomm AI Hub's client. Uploads and jobs are remembered by content, so nothing is sent or run twice."""

import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import load_external_data_for_model

from context_bins.compiling.qnn import require_file_to_send
from context_bins.contract.graphs import Binary, Graph, Source
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import follow_links, load_model, weight_files
from context_bins.system.cache import entry_path
from context_bins.system.files import sha256
from context_bins.system.progress import log

Confirm = Callable[[list[tuple[str, int]]], bool]  # gets the name and size of each upload
Specs = Mapping[str | None, tuple[Any, Any]]  # by graph, its inputs and outputs as the service describes them
_VERSION = "--qairt_version"


@dataclass(frozen=True)
class Upload:
    name: str
    size: int
    digest: str
    kind: str  # "model" or "dataset"
    send: Callable[[Any], Any]  # gets the client


@dataclass(frozen=True)
class Linking:
    job: Any
    parts: Mapping[str, Any]  # the compiled model of each graph, by its name


def binary_upload(binary: Binary) -> Upload:
    path = require_file_to_send(binary)
    return Upload(path.name, path.stat().st_size, sha256(path), "model", lambda client: client.upload_model(str(path)))


def source_upload(source: Source, name: str) -> Upload:
    """As a folder, which is how AI Hub takes a model with its weights in a file of their own."""
    model = load_model(source)
    weights = weight_files(model, source.path)

    def send(client: Any) -> Any:
        load_external_data_for_model(model, str(follow_links(model, source.path)))
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch) / f"{name}.onnx").mkdir()
            onnx.save(model, folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
            return client.upload_model(str(folder))

    digest = hashlib.sha256(model.SerializeToString() + "".join(map(sha256, weights)).encode()).hexdigest()
    return Upload(
        f"{name}.onnx", model.ByteSize() + sum(path.stat().st_size for path in weights), digest, "model", send
    )


def dataset_upload(name: str, entries: Mapping[str, list[Array]]) -> Upload:
    """`entries` has one list for each tensor, in the order of the model's inputs."""
    digest = hashlib.sha256()
    for key, arrays in entries.items():
        digest.update(f"{key} {len(arrays)} {arrays[0].dtype} {arrays[0].shape}".encode())
        for array in arrays:
            digest.update(array.tobytes())
    size = sum(array.nbytes for arrays in entries.values() for array in arrays)
    return Upload(name, size, digest.hexdigest(), "dataset", lambda client: client.upload_dataset(dict(entries), name))


class Hub:
    """`options` are the user's, each for all jobs or, after "compile:", "link:" or "inference:", for those."""

    def __init__(self, confirm: Confirm, options: Sequence[str] = ()) -> None:
        try:
            import qai_hub
        except ImportError as error:
            raise QnnRunnerError("AI Hub needs the extra `hub`. In a clone, run: pip install '.[hub]'") from error
        self._confirm, self._options, self._client = confirm, options, qai_hub.Client()
        self._job_memos: dict[str, Path] = {}
        self._recalled: set[str] = set()  # jobs that had finished before this command
        try:
            self._config = self._client.config
        except Exception as error:
            raise QnnRunnerError("AI Hub has no token. Run `qai-hub configure --api_token TOKEN`.") from error
        with self._asking("start"):
            self._client.set_verbose(False)

    def device(self, name: str) -> Any:
        with self._asking("list its devices"):
            found = self._client.get_devices(name=name)
        if not found:
            raise QnnRunnerError(f"AI Hub has no device {name!r}. `qai-hub list-devices` shows their names.")
        return found[-1]

    def upload(self, uploads: Sequence[Upload]) -> list[Any]:
        """A handle for each, asking first about those that AI Hub does not have yet."""
        handles = {each.digest: self._recall(each.kind, each.digest) for each in uploads}
        due = list({each.digest: each for each in uploads if handles[each.digest] is None}.values())
        if due and not self._confirm([(each.name, each.size) for each in due]):
            raise QnnRunnerError("Nothing was uploaded. Answer yes, or pass --yes.")
        for each in due:
            log.debug("Uploading %s", each.name)
            with self._asking(f"take {each.name}"):
                handles[each.digest] = handle = each.send(self._client)
            self._memo(each.digest).write_text(getattr(handle, f"{each.kind}_id"))
        return [handles[each.digest] for each in uploads]

    def submit(self, kind: str, options: Sequence[str] = (), version: str | None = None, **arguments: Any) -> Any:
        """A compile, link or inference job: the same one as before, unless that failed. `version` is QAIRT's."""
        scoped = (re.fullmatch(r"(?:(compile|link|inference):)?(.*)", each, re.DOTALL) for each in self._options)
        options = [*options, *(found[2] for found in scoped if found and found[1] in (None, kind))]
        if (release := re.search(r"\d+\.\d+", version or "")) and not any(_VERSION in each for each in options):
            options.append(f"{_VERSION} {release[0]}")
        arguments["options"] = " ".join(options)
        key = json.dumps([kind, arguments], default=_identity, sort_keys=True)
        job = self._recall("job", key)
        with self._asking(f"start a {kind} job"):
            if job is None or job.get_status().failure:
                job = getattr(self._client, f"submit_{kind}_job")(**arguments)
            elif job.get_status().success:
                self._recalled.add(job.job_id)
        self._job_memos[job.job_id] = self._memo(key)
        self._memo(key).write_text(job.job_id)
        return job

    def result(self, job: Any, fetch: Callable[[Any], Any]) -> Any:
        log.debug("Waiting for %s", job.url)
        try:
            with self._asking(f"finish {job.url}"):
                status = job.wait()
                found = fetch(job) if status.success else None
        except QnnRunnerError:
            if job.job_id in self._recalled:  # what it made may have expired
                self.forget(job)
            raise
        except KeyboardInterrupt as error:
            raise QnnRunnerError(f"Interrupted. {job.url} goes on: run the same command again to resume.") from error
        if not status.success:
            raise QnnRunnerError(f"The job {job.url} failed: {self._redacted(status.message)} Its log is at that link.")
        if not found:
            self.forget(job)
            raise QnnRunnerError(
                f"The job {job.url} gave no output. Its log is at that link; running again retries it."
            )
        return found

    def forget(self, job: Any) -> None:
        """So that running again starts a new one."""
        self._job_memos[job.job_id].unlink(missing_ok=True)

    def compile(self, groups: Sequence[Mapping[str, Graph]], device: Any, version: str | None = None) -> list[Linking]:
        """A link job for each group of graphs, which go by name into one binary. All jobs run side by side."""
        named = {name: graph for group in groups for name, graph in group.items()}
        models = self.upload([source_upload(graph.source, name) for name, graph in named.items() if graph.source])
        jobs = {}
        for (name, graph), model in zip(named.items(), models, strict=True):
            specs = {spec.name: (spec.shape, spec.dtype) for spec in graph.inputs}
            options = _compile_options(name, graph)
            jobs[name] = self.submit(
                "compile", options, version, model=model, device=device, name=name, input_specs=specs
            )
        compiled = {name: self.result(job, lambda job: job.get_target_model()) for name, job in jobs.items()}
        parts = [{name: compiled[name] for name in group} for group in groups]
        return [
            Linking(self.submit("link", (), version, models=[*each.values()], device=device), each) for each in parts
        ]

    def download(self, job: Any, path: Path) -> Any:
        """A link job's binary, and its handle."""
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            shutil.move(self.result(job, lambda job: job.download_target_model(str(Path(scratch) / path.name))), path)
        model = self.result(job, lambda job: job.get_target_model())
        self._memo(sha256(path)).write_text(model.model_id)  # so that it is not uploaded back
        return model

    def specs(self, model: Any) -> Specs:
        with self._asking("describe a model"):
            described = (name for name, inputs in model.input_spec.items() if inputs and model.output_spec.get(name))
            return {name: (model.input_spec[name], model.output_spec[name]) for name in described}

    def linked_specs(self, linking: Linking, model: Any) -> Specs:
        """A link job may describe nothing. Its parts then say what went into it."""
        parts = linking.parts.items()
        of_the_parts: Specs = {name: each for name, part in parts for each in self.specs(part).values()}
        specs = self.specs(model) or of_the_parts
        if len(specs) < len(linking.parts):
            self.forget(linking.job)
            raise QnnRunnerError(f"The job {linking.job.url} does not describe its graphs. Running again retries it.")
        return specs

    def version(self, model: Any) -> str | None:
        """Of the QAIRT that made it."""
        with self._asking("describe a model"):
            stated = {key.name: value for key, value in model.metadata.items()}
        return stated.get("QAIRT_SDK_VERSION") or stated.get("QNN_SDK_VERSION")

    def _recall(self, kind: str, key: str) -> Any:
        if self._memo(key).exists():
            with suppress(QnnRunnerError), self._asking("recall"):  # it may be gone, or another account's
                handle = getattr(self._client, f"get_{kind}")(self._memo(key).read_text())
                return None if kind == "dataset" and handle.is_expired() else handle
        return None

    def _memo(self, key: str) -> Path:
        return entry_path("hub", hashlib.sha256(f"{self._config.api_url} {key}".encode()).hexdigest())

    def _redacted(self, text: object) -> str:
        return " ".join(str(text).replace(self._config.api_token or "\0", "[token]").split())[:400]

    @contextmanager
    def _asking(self, task: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # the client prints its notices
                yield
        except Exception as error:  # its own errors, and those of requests and botocore
            raise QnnRunnerError(f"AI Hub could not {task}: {self._redacted(error)} Run again to resume.") from None


def _compile_options(name: str, graph: Graph) -> list[str]:
    has_int64 = any(spec.dtype == "int64" for spec in (*graph.inputs, *graph.outputs))
    return [
        "--target_runtime qnn_dlc",
        f"--output_names {','.join(spec.name for spec in graph.outputs)}",
        f"--qnn_options context_enable_graphs={name}",
        *(["--truncate_64bit_io"] if has_int64 else []),
    ]


def _identity(handle: Any) -> str:
    return getattr(handle, "model_id", None) or getattr(handle, "dataset_id", None) or f"{handle.name} {handle.os}"
