/* Runs QNN context binaries for qnn-runner, over standard input and output: qnn_worker LIBRARY_FOLDER
 *
 * It only holds buffers and runs graphs on them; all scheduling is in Python. The protocol is described in
 * qnn_runner/backends/wire.py. Plain C99 and POSIX, for a little-endian 64-bit machine.
 */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "onnxruntime_c_api.h"

enum { PROTOCOL_VERSION = 2 };
enum { HELLO = 1, ALLOCATE, WRITE, COPY, READ, LOAD, RUN, UNLOAD };
enum { OK, FAILED };
enum { MAX_BUFFERS = 1 << 18, MAX_GRAPHS = 4096, MAX_TENSORS = 4096, MAX_RANK = 8, MAX_NAME = 4096 };
#define MAX_BYTES ((uint64_t)1 << 31) /* of a request or a buffer */
#define PROVIDER "QNNExecutionProvider"

typedef struct { uint8_t *data; uint64_t size; } Bytes;
typedef struct { uint8_t *first; uint64_t rows, row_size, stride; } Region;

static FILE *replies;
static const char *libraries;
static Bytes request, unread; /* the payload in hand, and the part of it that is still to be parsed */
static Bytes buffers[MAX_BUFFERS];
static OrtSession *sessions[MAX_GRAPHS];
static const OrtApi *ort;
static OrtEnv *env;
static OrtMemoryInfo *memory;
static int is_plugin;
static char *names[MAX_TENSORS]; /* of the call in hand: inputs, then outputs */
static OrtValue *values[MAX_TENSORS];

/* ---- Requests and replies ---- */

static void put(const void *data, uint64_t size) {
    if (size && fwrite(data, 1, size, replies) != size) exit(1);
}

static void begin_reply(uint64_t status, uint64_t size) {
    uint64_t header[2] = {status, size};
    put(header, sizeof header);
}

static void reply(uint64_t status, const void *data, uint64_t size) {
    begin_reply(status, size);
    put(data, size);
}

/* After a bad request the stream cannot be trusted, so the worker says why and ends. */
static void require(int holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "qnn_worker error: %s\n", problem);
    reply(FAILED, problem, strlen(problem));
    exit(2);
}

static uint8_t *take(uint64_t size) {
    require(size <= unread.size, "a field runs past the end of its request");
    unread.data += size;
    unread.size -= size;
    return unread.data - size;
}

static uint64_t number_below(uint64_t limit) {
    uint64_t value;
    memcpy(&value, take(sizeof value), sizeof value);
    require(value < limit, "a number is out of range");
    return value;
}

static Bytes string(void) {
    Bytes bytes;
    bytes.size = number_below(MAX_BYTES);
    bytes.data = take(bytes.size);
    return bytes;
}

static char *text(void) {
    Bytes bytes = string();
    require(bytes.size < MAX_NAME, "a name is too long");
    char *copy = strndup((const char *)bytes.data, bytes.size);
    require(copy != NULL, "out of memory");
    return copy;
}

static Bytes *buffer(void) {
    Bytes *found = &buffers[number_below(MAX_BUFFERS)];
    require(found->data != NULL, "a buffer is used before it is allocated");
    return found;
}

/* All four numbers are below 2^31, so none of this can overflow. */
static Region region(void) {
    Bytes *whole = buffer();
    uint64_t offset = number_below(MAX_BYTES);
    Region part;
    part.rows = number_below(MAX_BYTES);
    part.row_size = number_below(MAX_BYTES);
    part.stride = number_below(MAX_BYTES);
    require(part.rows && part.stride && offset + part.row_size <= part.stride, "a region's rows overlap");
    require(part.rows * part.stride <= whole->size, "a region lies outside its buffer");
    part.first = whole->data + offset;
    return part;
}

/* ---- Buffers ---- */

static void allocate(void) {
    Bytes *target = &buffers[number_below(MAX_BUFFERS)];
    uint64_t size = number_below(MAX_BYTES);
    Bytes element = string();
    require(element.size && size && size % element.size == 0, "a buffer is not a whole number of elements");
    free(target->data);
    target->size = size;
    target->data = malloc(size);
    require(target->data != NULL, "out of memory");
    for (uint64_t at = 0; at < size; at += element.size) memcpy(target->data + at, element.data, element.size);
}

static void copy_rows(Region target, Region source) {
    require(target.rows == source.rows && target.row_size == source.row_size, "two regions differ in size");
    for (uint64_t row = 0; row < target.rows; row++)
        memmove(target.first + row * target.stride, source.first + row * source.stride, target.row_size);
}

static void write_region(void) {
    Region target = region();
    Bytes data = string();
    require(data.size == target.rows * target.row_size, "the data does not fill its region");
    Region source = {data.data, target.rows, target.row_size, target.row_size};
    copy_rows(target, source);
}

static void copy_region(void) {
    Region source = region();
    copy_rows(region(), source);
}

static void read_region(void) {
    Region source = region();
    begin_reply(OK, source.rows * source.row_size);
    for (uint64_t row = 0; row < source.rows; row++) put(source.first + row * source.stride, source.row_size);
}

/* ---- ONNX Runtime ---- */

/* Answers the request with the error, if there is one. */
static int failed(OrtStatus *status) {
    if (!status) return 0;
    const char *message = ort->GetErrorMessage(status);
    reply(FAILED, message, strlen(message));
    ort->ReleaseStatus(status);
    return 1;
}

static const char *library(const char *name) {
    static char path[2 * MAX_NAME];
    snprintf(path, sizeof path, "%s/%s", libraries, name);
    return path;
}

static void start_runtime(void) {
    const OrtApiBase *(*api_base)(void);
    void *handle = dlopen(library("libonnxruntime.so"), RTLD_NOW);
    if (!handle) require(0, dlerror());
    *(void **)&api_base = dlsym(handle, "OrtGetApiBase");
    ort = api_base ? api_base()->GetApi(ORT_API_VERSION) : NULL;
    require(ort != NULL, "libonnxruntime.so is older than the header that the worker was built with");
    if (failed(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "qnn_worker", &env))) exit(2);
    if (failed(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory))) exit(2);
    const char *plugin = library("libonnxruntime_providers_qnn.so"); /* some builds have QNN inside instead */
    is_plugin = access(plugin, R_OK) == 0;
    if (is_plugin && failed(ort->RegisterExecutionProviderLibrary(env, PROVIDER, plugin))) exit(2);
}

static OrtStatus *choose_htp(OrtSessionOptions *options) {
    const char *keys[] = {"backend_path", "offload_graph_io_quantization"};
    const char *settings[] = {library("libQnnHtp.so"), "0"};
    if (!is_plugin) return ort->SessionOptionsAppendExecutionProvider(options, "QNN", keys, settings, 2);
    const OrtEpDevice *const *devices;
    size_t count;
    OrtStatus *status = ort->GetEpDevices(env, &devices, &count);
    for (size_t i = 0; !status && i < count; i++)
        if (strcmp(ort->EpDevice_EpName(devices[i]), PROVIDER) == 0)
            return ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, keys, settings, 2);
    return status ? status : ort->CreateStatus(ORT_FAIL, "error: the QNN plugin found no device");
}

static void load(void) {
    OrtSession **session = &sessions[number_below(MAX_GRAPHS)];
    Bytes model = string();
    char *path = names[0] = text();
    const char *shared = number_below(2) ? "1" : "0"; /* with the other graphs of its file */
    require(*session == NULL, "a graph is loaded twice");
    if (!ort) start_runtime();
    OrtSessionOptions *options = NULL;
    if (!failed(ort->CreateSessionOptions(&options)) &&
        !failed(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1")) &&
        !failed(ort->AddSessionConfigEntry(options, "ep.share_ep_contexts", shared)) &&
        !failed(ort->AddSessionConfigEntry(options, "ep.context_file_path", path)) && !failed(choose_htp(options)) &&
        !failed(ort->CreateSessionFromArray(env, model.data, model.size, options, session)))
        reply(OK, NULL, 0);
    if (options) ort->ReleaseSessionOptions(options);
}

static OrtStatus *tensor(uint64_t index) {
    static const uint8_t element_sizes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8}; /* by ONNX type */
    names[index] = text();
    Bytes *data = buffer();
    uint64_t type = number_below(sizeof element_sizes), rank = number_below(MAX_RANK + 1), size = element_sizes[type];
    int64_t shape[MAX_RANK];
    for (uint64_t axis = 0; axis < rank; axis++) {
        shape[axis] = (int64_t)number_below(MAX_BYTES);
        size *= (uint64_t)shape[axis];
        require(size < MAX_BYTES, "a tensor is too large");
    }
    require(size == data->size, "a tensor's shape does not fit its buffer");
    return ort->CreateTensorWithDataAsOrtValue(memory, data->data, size, shape, rank, (ONNXTensorElementDataType)type,
                                               &values[index]);
}

static uint64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static void run(void) {
    OrtSession *session = sessions[number_below(MAX_GRAPHS)];
    require(session != NULL, "a graph is run before it is loaded");
    uint64_t inputs = number_below(MAX_TENSORS), outputs = number_below(MAX_TENSORS - inputs);
    for (uint64_t i = 0; i < inputs + outputs; i++)
        if (failed(tensor(i))) return;
    uint64_t started = microseconds();
    if (failed(ort->Run(session, NULL, (const char *const *)names, (const OrtValue *const *)values, inputs,
                        (const char *const *)names + inputs, outputs, values + inputs)))
        return;
    uint64_t took = microseconds() - started;
    reply(OK, &took, sizeof took);
}

static void release_tensors(void) {
    for (int i = 0; i < MAX_TENSORS && names[i]; i++) {
        if (values[i]) ort->ReleaseValue(values[i]);
        free(names[i]);
        names[i] = NULL;
        values[i] = NULL;
    }
}

static void unload(void) {
    for (int i = 0; i < MAX_GRAPHS; i++) {
        if (sessions[i]) ort->ReleaseSession(sessions[i]);
        sessions[i] = NULL;
    }
}

/* ---- The loop ---- */

static void serve(uint64_t operation) {
    static const uint64_t version = PROTOCOL_VERSION;
    switch (operation) {
    case HELLO: reply(OK, &version, sizeof version); break;
    case ALLOCATE: allocate(); break;
    case WRITE: write_region(); break;
    case COPY: copy_region(); break;
    case READ: read_region(); break;
    case LOAD: load(); break;
    case RUN: run(); break;
    case UNLOAD: unload(); break;
    default: require(0, "an unknown operation");
    }
    release_tensors();
}

int main(int argc, char **argv) {
    if (argc != 2 || strlen(argv[1]) >= MAX_NAME) {
        fputs("usage: qnn_worker LIBRARY_FOLDER\n", stderr);
        return 2;
    }
    libraries = argv[1];
    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
    replies = fdopen(dup(STDOUT_FILENO), "wb"); /* QNN prints on standard output, so that now goes to stderr */
    if (!replies || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return 1;

    uint64_t header[2];
    for (size_t got; (got = fread(header, 1, sizeof header, stdin)) > 0; fflush(replies)) {
        require(got == sizeof header, "a header is cut");
        require(header[1] < MAX_BYTES, "a request is too long");
        free(request.data);
        request.size = header[1];
        request.data = malloc(request.size + 1);
        require(request.data != NULL, "out of memory");
        require(fread(request.data, 1, request.size, stdin) == request.size, "a request is cut");
        unread = request;
        serve(header[0]);
    }
    unload();
    return 0;
}
