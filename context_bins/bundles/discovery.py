"""Finding the shards in somebody else's folder, and the number of each from its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from context_bins.bundles.bundle import Options
from context_bins.bundles.composed import calls_binaries, run_as_they_are
from context_bins.bundles.descriptions import Undescribed, describe_binary, is_a_plain_wrapper, wrapped_binaries
from context_bins.bundles.executorch import program_signatures
from context_bins.bundles.manifest import MANIFEST, MAX_SHARDS
from context_bins.contract.graphs import Signature
from context_bins.contract.names import is_of_an_encoder, shard_number, variant_of, without_variant
from context_bins.findings import Finding, QnnRunnerError
from context_bins.graph_files.aimet_qdq import open_with_encodings
from context_bins.system.output import is_unfinished
from context_bins.system.words import some_of

GRAPHS_BELOW = "onnx"

_ONNX_SUFFIXES = (".onnx", ".aimet")
_NOT_A_SHARD = re.compile(r"\..*|.*_lut\.bin|(pytorch|openvino)_.*|training_args.*")


@dataclass(frozen=True)
class Found:
    signatures: list[tuple[int, Signature]]  # each with its shard
    sources: list[tuple[int, Signature]]  # ONNX graphs that lie beside binaries
    notes: list[Finding]
    undescribed: Sequence[Path] = ()  # binaries that were passed over for the ONNX graphs


def holds_graphs(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or is_unfinished(folder) or bool(_entries(folder) or _programs(folder))


def may_be_a_shard(path: Path) -> bool:
    return path.suffix.lower() in (*_ONNX_SUFFIXES, ".bin") and not _NOT_A_SHARD.fullmatch(path.name)


def _entries(folder: Path) -> list[Path]:
    """The ONNX graphs and binaries, which a repository keeps one folder down."""
    for place in filter(Path.is_dir, (folder, folder / GRAPHS_BELOW)):
        if found := sorted(filter(may_be_a_shard, place.iterdir())):
            return found
    return []


def chosen_variant(graphs: Sequence[Path], wanted: str | None, holder: object) -> list[Path]:
    """`wanted` is a variant's name or its file's. It is needed if some graphs differ in nothing else."""
    variants = {graph: variant_of(graph.stem) for graph in graphs}
    has_several = len({without_variant(graph.stem) for graph in graphs}) < len({graph.stem for graph in graphs})
    if not (wanted or has_several):
        return list(graphs)
    if chosen := [graph for graph in graphs if wanted and (wanted == graph.name or wanted.lower() == variants[graph])]:
        return chosen
    problem = f"has no variant {wanted!r}" if wanted else "holds several variants of the model"
    offer = f"Choose with --variant: {', '.join(sorted(set(variants.values())))}." if graphs else "Drop --variant."
    raise QnnRunnerError(f"{holder} {problem}. {offer}")


def discover(folder: Path, options: Options, only: Path | None = None) -> Found:
    """All the graphs of a folder, or those of one file in it."""
    entries, strict, sdk = _entries(folder), options.verify != "nothing", options.sdk
    wants_the_encoder = only is not None and is_of_an_encoder(only.stem)
    entries = [entry for entry in entries if is_of_an_encoder(entry.stem) == wants_the_encoder]
    if program := _chosen_program(folder, entries, options.variant):
        return Found([*program_signatures(program)], [], [])
    onnx_entries = [entry for entry in entries if entry.suffix.lower() in _ONNX_SUFFIXES]
    chosen = [only] if only in onnx_entries else chosen_variant(onnx_entries, options.variant, folder)
    opened = {entry: open_with_encodings(_onnx_file(entry), strict) for entry in chosen}
    wrappers = {entry for entry, (_, model) in opened.items() if is_a_plain_wrapper(model)}
    if any(calls_binaries(signature) for entry, (signature, _) in opened.items() if entry not in wrappers):
        return Found(_numbered({entry: [each] for entry, each in run_as_they_are(opened).items()}), [], [])
    wrapped = [each for entry in opened if entry in wrappers for each in wrapped_binaries(*opened[entry])]
    graphs = {entry: [signature] for entry, (signature, _) in opened.items() if entry not in wrappers}
    wrapped = [_counted(each, wrapped) for each in wrapped]
    files = [entry for entry in entries if entry.suffix.lower() == ".bin" and entry.is_file()]
    if only:
        files = [file for file in files if only == file or only in wrappers]
        graphs = {entry: found for entry, found in graphs.items() if entry == only}
    kept = _without_strays([*graphs, *files])
    notes = [
        Finding(f"{path.name} has no shard number in its name, and was ignored.")
        for path in (*graphs, *files)
        if path not in kept
    ]
    graphs = {entry: found for entry, found in graphs.items() if entry in kept}
    files, binaries = [file for file in files if file in kept], {}
    for file in files:
        try:
            binaries[file] = [each for each in wrapped if each.path == file] or describe_binary(file, sdk)
        except Undescribed:
            if not graphs:
                raise
            notes.append(Finding(f"Nothing describes {file.name}, so the ONNX files are used."))
            return Found(_numbered(graphs), [], notes, files)
    return Found(_numbered(binaries or graphs), _numbered(graphs) if binaries else [], notes)


def encoder_files(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if is_of_an_encoder(entry.stem)]


def _chosen_program(folder: Path, shards: Sequence[Path], wanted: str | None) -> Path | None:
    """ExecuTorch's script leaves other files beside it, such as a tokenizer.bin."""
    programs = _programs(folder)
    if named := [path for path in programs if path.name == wanted]:
        return named[0]
    if not programs or any(path.suffix.lower() != ".bin" or shard_number(path.stem) for path in shards):
        return None
    if len(programs) > 1:
        raise QnnRunnerError(f"{folder} holds several programs: {some_of([each.name for each in programs])}. Give one.")
    return programs[0]


def _programs(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[pP][tT][eE]"))


def _onnx_file(entry: Path) -> Path:
    """A model file, or the one inside an `X.onnx` or `X.aimet` folder."""
    if not entry.is_dir():
        return entry
    files = [path for path in entry.iterdir() if path.suffix.lower() == ".onnx" and not path.name.startswith(".")]
    if len(files) != 1:
        raise QnnRunnerError(f"{entry} holds {len(files)} .onnx files. A part's folder must hold exactly one.")
    return files[0]


def _counted(signature: Signature, wrapped: Sequence[Signature]) -> Signature:
    """Several wrappers of one file are graphs that share its weights."""
    count = sum(each.path == signature.path for each in wrapped)
    return replace(
        signature, binary=signature.binary and replace(signature.binary, graph_count=count, shares_weights=count > 1)
    )


def _without_strays(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if shard_number(path.stem) is not None] or list(paths)


def _by_hand_over(files: dict[Path, list[Signature]]) -> dict[Path, int | None]:
    """Each file comes after those whose outputs it takes. Empty if the tensors' names do not chain them all."""
    takes = {path: {spec.name for each in found for spec in each.inputs} for path, found in files.items()}
    gives = {path: {spec.name for each in found for spec in each.outputs} for path, found in files.items()}
    givers = {path: {other for other in files if gives[other] & takes[path]} for path in files}
    numbers: dict[Path, int | None] = {}
    for number in range(1, len(files) + 1):
        numbers |= {path: number for path in files if path not in numbers and givers[path] <= numbers.keys()}
    return numbers if len(numbers) == len(files) and any(givers.values()) else {}


def _numbered(files: dict[Path, list[Signature]]) -> list[tuple[int, Signature]]:
    numbers = {path: shard_number(path.stem) for path in files}
    if None in numbers.values():
        numbers = _by_hand_over(files) or numbers
    if None in numbers.values():  # no name says "part": take the last number that differs between the names
        columns = zip(*([int(n) for n in re.findall(r"\d+", path.stem)][::-1] for path in files), strict=False)
        varying = next((c for c in columns if len(set(c)) > 1 and max(c) <= len(files) + 1), [1] * len(files))
        numbers = dict(zip(files, varying, strict=True))
    shift = int(0 in numbers.values())
    numbered = [((numbers[path] or 0) + shift, signature) for path, found in files.items() for signature in found]
    for shard, signature in numbered:
        if shard > MAX_SHARDS:
            raise QnnRunnerError(f"{signature.path} reads as shard {shard}, over the limit of {MAX_SHARDS}. Rename it.")
    return numbered
