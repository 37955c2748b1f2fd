/* run_graph for host.c, for a bundle of ONNX graphs in the current folder. */
#include <stdio.h>

#include "onnxruntime_c_api.h"
#include "qnn_host.h"

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
}

static OrtSession *session_of(const qnn_graph *graph) {
    static OrtEnv *env;
    static OrtSessionOptions *options;
    static OrtSession *sessions[QNN_PIPELINES][QNN_SHARDS];
    if (!ort) {
        ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
        check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &env));
        check(ort->CreateSessionOptions(&options));
        check(ort->AddSessionConfigEntry(options, "session.disable_quant_qdq", "1")); /* round only where the graph does */
    }
    int pipeline = 0;
    while (qnn_graphs[pipeline]->width != graph->width || qnn_graphs[pipeline]->context != graph->context) pipeline++;
    OrtSession **session = &sessions[pipeline][graph->shard - 1];
    if (!*session) check(ort->CreateSession(env, graph->file, options, session));
    return *session;
}

void run_graph(const qnn_graph *graph, void **buffers) {
    OrtSession *session = session_of(graph);
    OrtMemoryInfo *memory;
    OrtValue *values[QNN_MOST_TENSORS];
    const char *names[QNN_MOST_TENSORS];
    size_t inputs = (size_t)graph->inputs, outputs = (size_t)graph->outputs;
    check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
    for (size_t i = 0; i < inputs + outputs; i++) {
        const qnn_tensor *tensor = &graph->tensors[i];
        names[i] = tensor->name;
        check(ort->CreateTensorWithDataAsOrtValue(memory, buffers[i], tensor->bytes, tensor->shape, (size_t)tensor->rank,
                                                  (ONNXTensorElementDataType)tensor->storage.type, &values[i]));
    }
    check(ort->Run(session, NULL, names, (const OrtValue *const *)values, inputs, names + inputs, outputs, values + inputs));
    for (size_t i = 0; i < inputs + outputs; i++) ort->ReleaseValue(values[i]);
    ort->ReleaseMemoryInfo(memory);
}
