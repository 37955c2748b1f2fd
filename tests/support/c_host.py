"""The example C host, built on a bundle's header. Its calls come back here, to run on any backend."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from qnn_runner import OrtBackend
from qnn_runner.backends.protocol import run_alone
from qnn_runner.host_code.header import write_host_code

EXAMPLES = Path(__file__).parents[2] / "examples"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
COMPILERS = {"C": ["cc", "-std=c99"], "C++": ["c++", "-x", "c++", "-std=c++11"]}

_Run = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.POINTER(ctypes.c_void_p))
_GLUE = """
#define main host_main
#include "host.c"
static void (*callback)(int, const char **, void **);
void run_graph(const qnn_graph *graph, void **buffers) {
    const char *names[QNN_MOST_TENSORS];
    for (int i = 0; i < graph->inputs + graph->outputs; i++) names[i] = graph->tensors[i].name;
    callback((int)(((size_t)graph - (size_t)qnn_graphs) / sizeof *graph), names, buffers);
}
#ifdef __cplusplus
extern "C"
#endif
int start(void (*run)(int, const char **, void **), int argc, char **argv) {
    callback = run;
    return host_main(argc, argv);
}
"""


def run_c_host(bundle, folder, ids, count, language="C", edit=lambda header: header):
    """The folder of its dump."""
    folder.mkdir(parents=True, exist_ok=True)
    write_host_code(bundle, folder)
    (folder / "qnn_host.h").write_text(edit((folder / "qnn_host.h").read_text()))
    (folder / "glue.c").write_text(_GLUE)
    includes, library = ["-I", folder, "-I", EXAMPLES], folder / "host.so"
    subprocess.run(
        [*COMPILERS[language], *STRICT, *includes, "-shared", "-fPIC", folder / "glue.c", "-o", library], check=True
    )
    graphs = [graph for pipeline in bundle.pipelines for graph in pipeline.graphs]
    words = [str(word).encode() for word in ("host", folder / "dump", count, *ids)]
    with OrtBackend() as backend:
        run = _Run(lambda index, names, buffers: _run(backend, graphs[index], names, buffers))
        assert ctypes.CDLL(library).start(run, len(words), (ctypes.c_char_p * len(words))(*words)) == 0
    return folder / "dump"


def _run(backend, graph, names, buffers):
    specs = {spec.name: spec for spec in (*graph.inputs, *graph.outputs)}
    views = {}
    for index in range(len(specs)):
        spec = specs[names[index].decode()]
        memory = (ctypes.c_char * spec.nbytes).from_address(buffers[index])
        views[spec.name] = np.frombuffer(memory, spec.dtype).reshape(spec.shape)
    for name, values in run_alone(backend, graph, views).items():
        views[name][...] = values
