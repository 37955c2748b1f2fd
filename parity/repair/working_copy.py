"""The copy that `fix` works on."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.manifest import MANIFEST, FileEntry, file_entries, read_manifest, relative_paths
from context_bins.bundles.reader import read_every_shape, read_source, source_folder, whole_bundle
from context_bins.compiling.recompiler import recompile
from context_bins.contract.graphs import Graph
from context_bins.editing.copying import copy_folder
from context_bins.editing.json_files import set_keys
from context_bins.editing.model_file import ModelFile, edit_files
from context_bins.editing.workspace import CannotEdit, Workspace
from context_bins.system.progress import track
from parity.compare.comparison import in_the_shards_basis
from parity.compare.outputs.targets import targets_for_run
from parity.drive.further_runs import run_on_prose
from parity.drive.tokens import drive
from parity.history.reading import read_history
from parity.reference.model import Reference
from parity.reference.opening import open_reference
from qnn_runner.backends.ort import OrtBackend

SOURCE = "source"  # the folder in the copy of a compiled bundle that holds its mended ONNX graphs
NO_SOURCE = "The bundle has only binaries, which cannot be edited. Put the ONNX graphs beside them, or export again."


@dataclass(frozen=True)
class Compiling:
    soc_model: int | None  # for binaries that do not say
    timeout: float


class WorkingCopy:
    """`workspace` holds a plain copy of the original."""

    def __init__(self, original: Bundle, workspace: Workspace, compiling: Compiling, restores_any_weight: bool) -> None:
        self.restores_any_weight = restores_any_weight  # even one that training could have changed
        self._graph_files: set[Path] = set()  # that an edit of the graphs has written to
        self.original, self.workspace, self._compiling = original, workspace, compiling
        self.folder, self.ids = workspace.folder, list[int]()  # the ids are those that the fault showed on
        self._stale: set[int] = set()  # shards whose binaries are older than their graphs
        self._follow_a_moved_project()

    def open(self) -> Bundle:
        return whole_bundle(self.folder, self.original.options)

    def apply(self, change: Callable[[], None]) -> bool:
        """And then bring the binaries and the manifests up to date. False if it changed nothing."""
        mark, self._stale = self.workspace.mark(), set()
        binaries = read_every_shape(self.folder, self.original.options)
        change()
        if self._stale and binaries.graphs[0].binary:
            chip, timeout = self._compiling.soc_model, self._compiling.timeout
            recompile(self.workspace, binaries, self.source(), self._stale, chip, timeout)
        changed = self.workspace.changed_since(mark)
        if not changed or (self.folder / SOURCE in changed and not self._stale):
            return False
        self._update_hashes()
        return True

    def source(self) -> Bundle:
        """The ONNX graphs as they are now."""
        if not all(graph.source for graph in self.original.graphs):
            raise CannotEdit(NO_SOURCE)
        self._bring_the_source_in()
        return read_source(replace(self.original, folder=self.folder))

    def edit_graphs(self, edit: Callable[[ModelFile, Graph], None], shards: Collection[int] = ()) -> None:
        """Of those shards, or of all."""
        bundle = self.source()
        for shard in track(shards or range(1, bundle.shards + 1), "Changing the graphs"):
            graphs = {graph.source.path: graph for graph in bundle.graphs if graph.shard == shard and graph.source}
            sources, mark = [graph.source for graph in graphs.values() if graph.source], self.workspace.mark()
            edit_files(self.workspace, sources, lambda file, of=graphs: edit(file, of[file.source.path]))  # type: ignore[misc]
            if changed := self.workspace.changed_since(mark):
                self._graph_files.update(changed)
                self.compile_again([shard])

    @property
    def stale_binaries(self) -> list[str]:
        """Those that could not be compiled again, although the graphs beside them have changed."""
        if self._graph_files.isdisjoint(self.workspace.changed_since(0)):
            return []
        return [path.relative_to(self.original.folder).as_posix() for path in self.original.unopened_binaries]

    def name_the_model(self) -> None:
        """The one that the copy was checked against, so that it is the reference from now on."""
        model = self.original.model
        if model is None or model == self.original.exported_from:
            return
        for folder in self._folders_with_a_manifest():
            set_keys(self.workspace, folder / MANIFEST, {"model": asdict(model)})
        self._update_hashes()

    def _folders_with_a_manifest(self) -> list[Path]:
        return [folder for folder in (self.folder / SOURCE, self.folder) if (folder / MANIFEST).exists()]

    def compile_again(self, shards: Iterable[int]) -> None:
        self._stale.update(shards)

    @cached_property
    def reference(self) -> Reference:
        """With the weights in the bundle's own basis."""
        bundle = self.source()
        with OrtBackend() as backend:
            trace = drive(bundle, backend, run_on_prose(bundle)).trace
            history = read_history(bundle, open_reference(bundle), trace)
            return in_the_shards_basis(history, targets_for_run(bundle, backend)).reference

    def _bring_the_source_in(self) -> None:
        manifest = read_manifest(self.folder, "nothing") if (self.folder / MANIFEST).exists() else None
        if manifest and manifest.compiled and manifest.compiled.source != SOURCE:
            found = source_folder(replace(self.original, folder=self.folder), manifest, manifest.compiled)
            if found is None or (self.folder / SOURCE).exists():
                raise CannotEdit(f"The ONNX source cannot be copied to {SOURCE}/. Mend it, and compile it again.")
            copy_folder(found, self.workspace.make_way(self.folder / SOURCE))
            set_keys(self.workspace, self.folder / MANIFEST, {"compiled.source": SOURCE})

    def _update_hashes(self) -> None:
        for folder in self._folders_with_a_manifest():
            manifest = read_manifest(folder, "nothing")
            keys = {"files": _hashed(folder, manifest.files), "relative_paths": relative_paths(manifest, folder)}
            if manifest.compiled and manifest.compiled.source == SOURCE:
                keys["compiled.source_files"] = _hashed(folder / SOURCE, manifest.compiled.source_files)
            set_keys(self.workspace, folder / MANIFEST, keys)

    def _follow_a_moved_project(self) -> None:
        """What the original finds only by a relative path, the copy would not find."""
        folder = self.original.folder
        if not (folder / MANIFEST).exists():
            return
        manifest = read_manifest(folder, "nothing")
        keys: dict[str, object] = {}
        if (model := manifest.model_from(folder)) and model != manifest.model:
            keys["model"] = asdict(model)
        if manifest.compiled and not (self.folder / manifest.compiled.source).exists():
            found = source_folder(self.original, manifest, manifest.compiled)
            keys["compiled.source"] = str(found or manifest.compiled.source)
        set_keys(self.workspace, self.folder / MANIFEST, keys)


def _hashed(folder: Path, files: Mapping[str, FileEntry]) -> dict[str, object]:
    entries = file_entries(folder, [folder / name for name in files])
    return {name: entry.model_dump() for name, entry in entries.items()}
