/* What a host must feed to one bundle. Written by `qnn-runner header`; write it again when the bundle changes.
 * C99 or C++, header only. Link with -lm. HOST_CONTRACT.md says the same in words.
 *
 *     qnn_host host;
 *     qnn_open(&host);
 *     qnn_step step = qnn_plan(&host, ids, count);          takes step.count of the ids
 *     for (int shard = 1; shard <= QNN_SHARDS; shard++)
 *         run(qnn_graph_of(step, shard), qnn_fill_inputs(&host, step, shard));        `run` is yours
 *     qnn_update_cache(&host, step);
 *     qnn_read_logits(&host, step, logits);
 *
 * An app that has buffers of its own can put them into host.buffers and call qnn_reset in place of qnn_open. It can
 * also call qnn_fill_mask, qnn_fill_rope and qnn_convert by themselves.
 */
#ifndef QNN_HOST_H
#define QNN_HOST_H

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* With ONNX's numbers. */
typedef enum {
    QNN_FLOAT32 = 1, QNN_UINT8 = 2, QNN_INT8 = 3, QNN_UINT16 = 4, QNN_INT16 = 5, QNN_INT32 = 6, QNN_INT64 = 7,
    QNN_BOOL = 9, QNN_FLOAT16 = 10, QNN_UINT32 = 12
} qnn_type;

typedef enum {
    QNN_IDS, QNN_EMBEDDING, QNN_PER_LAYER_EMBEDDING, QNN_HIDDEN, QNN_CARRIED, QNN_MASK, QNN_COS, QNN_SIN,
    QNN_POSITIONS, QNN_INDEX, QNN_ZEROS, QNN_KEY, QNN_VALUE, QNN_LOGITS, QNN_CONV_STATE, QNN_RECURRENT_STATE
} qnn_role;

typedef struct {
    qnn_type type;
    float scale; /* real = (code - zero_point) * scale. 0 for values that are stored as they are */
    int32_t zero_point;
} qnn_storage;

typedef struct {
    const char *name; /* bind by this: a compiled graph has an order of its own */
    qnn_role role;
    qnn_storage storage;
    int rank;
    int64_t shape[6];
    size_t count, bytes;
    int group;                        /* 1 if it belongs to the sliding layers */
    int layer, first_head, time_axis; /* of keys and values. A state has just the layer */
    int from_shard, from_tensor;      /* the tensor that feeds this input. Shard 0 for none */
} qnn_tensor;

typedef struct {
    const char *file, *name; /* the name is that of the graph within a context binary */
    int shard, width, context;
    int pads_left;
    int inputs, outputs;
    const qnn_tensor *tensors; /* the inputs, and then the outputs */
} qnn_graph;

typedef struct {
    const float *frequencies; /* of RoPE, in radians for each position */
    float amplitude;
    int window; /* 0 for none */
} qnn_group;

typedef struct {
    const char *file; /* with a row for each token. NULL where the bundle has no such table */
    qnn_storage storage;
} qnn_table;

/* TABLES */

typedef struct {
    void *buffers[QNN_PIPELINES][QNN_SHARDS][QNN_MOST_TENSORS]; /* one for each tensor of each graph */
    const void *tables[2]; /* set these to the contents of the files in qnn_tables, if there are any */
    int tokens;            /* in the cache. Lower it to forget the last ones, unless a sliding cache has wrapped or
                              QNN_HAS_STATES: then call qnn_reset, and feed the first ones again */
} qnn_host;

/* One pass through the shards. */
typedef struct {
    int pipeline;
    int start, count; /* its tokens. The count is 0 if the context is full */
    int first_row;    /* the other rows are padding */
    const int32_t *ids;
} qnn_step;

/* ---- Values ---- */

static inline size_t qnn_size_of(qnn_type type) {
    if (type == QNN_UINT8 || type == QNN_INT8 || type == QNN_BOOL) return 1;
    if (type == QNN_UINT16 || type == QNN_INT16 || type == QNN_FLOAT16) return 2;
    return type == QNN_INT64 ? 8 : 4;
}

static inline double qnn_from_half(uint16_t bits) {
    int exponent = (bits >> 10) & 31, mantissa = bits & 1023;
    double size = exponent ? ldexp(1024 + mantissa, exponent - 25) : ldexp(mantissa, -24);
    if (exponent == 31) size = mantissa ? (double)NAN : HUGE_VAL;
    return bits >> 15 ? -size : size;
}

static inline uint16_t qnn_to_half(double value) {
    double size = fmin(fabs(value), 65504);
    int exponent = size < ldexp(1, -14) ? -14 : ilogb(size);
    return (uint16_t)((value < 0 ? 0x8000 : 0) + ((exponent + 14) << 10) + (int)rint(ldexp(size, 10 - exponent)));
}

static inline double qnn_get(qnn_storage storage, const void *data, size_t at) {
    double value;
    switch (storage.type) {
    case QNN_FLOAT32: return ((const float *)data)[at];
    case QNN_FLOAT16: return qnn_from_half(((const uint16_t *)data)[at]);
    case QNN_INT8: value = ((const int8_t *)data)[at]; break;
    case QNN_UINT16: value = ((const uint16_t *)data)[at]; break;
    case QNN_INT16: value = ((const int16_t *)data)[at]; break;
    case QNN_INT32: value = ((const int32_t *)data)[at]; break;
    case QNN_UINT32: value = ((const uint32_t *)data)[at]; break;
    case QNN_INT64: value = (double)((const int64_t *)data)[at]; break;
    default: value = ((const uint8_t *)data)[at];
    }
    return storage.scale > 0 ? (value - storage.zero_point) * storage.scale : value;
}

static inline double qnn_clamp(double value, double low, double high) { return fmin(fmax(value, low), high); }

/* Rounds to the nearest code, and saturates. */
static inline void qnn_put(qnn_storage storage, void *data, size_t at, double real) {
    double value = storage.scale > 0 ? rint(real / storage.scale) + storage.zero_point : real;
    switch (storage.type) {
    case QNN_FLOAT32: ((float *)data)[at] = (float)value; break;
    case QNN_FLOAT16: ((uint16_t *)data)[at] = qnn_to_half(value); break;
    case QNN_INT8: ((int8_t *)data)[at] = (int8_t)qnn_clamp(value, INT8_MIN, INT8_MAX); break;
    case QNN_UINT16: ((uint16_t *)data)[at] = (uint16_t)qnn_clamp(value, 0, UINT16_MAX); break;
    case QNN_INT16: ((int16_t *)data)[at] = (int16_t)qnn_clamp(value, INT16_MIN, INT16_MAX); break;
    case QNN_INT32: ((int32_t *)data)[at] = (int32_t)qnn_clamp(value, INT32_MIN, INT32_MAX); break;
    case QNN_UINT32: ((uint32_t *)data)[at] = (uint32_t)qnn_clamp(value, 0, UINT32_MAX); break;
    case QNN_INT64: ((int64_t *)data)[at] = (int64_t)value; break;
    default: ((uint8_t *)data)[at] = (uint8_t)qnn_clamp(value, 0, UINT8_MAX);
    }
}

/* Copies `count` values, and requantizes them unless both sides store them alike. */
static inline void qnn_convert(qnn_storage from, const void *source, size_t source_at, qnn_storage to, void *target,
                               size_t target_at, size_t count) {
    size_t size = qnn_size_of(to.type);
    if (from.type == to.type && from.scale == to.scale && from.zero_point == to.zero_point)
        memcpy((char *)target + target_at * size, (const char *)source + source_at * size, count * size);
    else
        for (size_t i = 0; i < count; i++) qnn_put(to, target, target_at + i, qnn_get(from, source, source_at + i));
}

/* A quantized zero is the zero point, and not the byte 0. */
static inline void qnn_fill_zeros(const qnn_tensor *tensor, void *data) {
    for (size_t at = 0; at < tensor->count; at++) qnn_put(tensor->storage, data, at, 0);
}

/* ---- Steps ---- */

static inline const qnn_graph *qnn_graph_of(qnn_step step, int shard) { return &qnn_graphs[step.pipeline][shard - 1]; }

/* For the next of `count` ids: the widest graphs that fit, or the narrowest for one id, at the smallest context. */
static inline qnn_step qnn_plan(const qnn_host *host, const int32_t *ids, int count) {
    qnn_step step = {0, host->tokens, 0, 0, ids};
    const qnn_graph *best = NULL;
    for (int pipeline = 0; pipeline < QNN_PIPELINES; pipeline++) { /* these are in the order of their contexts */
        const qnn_graph *graph = qnn_graphs[pipeline];
        if (graph->context - graph->width < step.start) continue;
        if (best && (count > 1 ? graph->width <= best->width : graph->width >= best->width)) continue;
        best = graph;
        step.pipeline = pipeline;
    }
    if (!best) return step;
    step.count = count < best->width ? count : best->width;
    step.first_row = best->pads_left ? best->width - step.count : 0;
    return step;
}

/* The token in a row, or -1 for padding. */
static inline int qnn_token_in(qnn_step step, int row) {
    return row >= step.first_row && row < step.first_row + step.count ? step.start + row - step.first_row : -1;
}

/* ---- Inputs ---- */

/* Token t is in slot t, or around a ring if the cache slides. A pad row sees itself, so that it stays finite.
 * But a recurrent layer takes a row that sees itself for real, so there pad rows see the first real one. */
static inline void qnn_fill_mask(const qnn_graph *graph, const qnn_tensor *mask, void *data, qnn_step step) {
    int columns = (int)mask->shape[3], slots = columns - graph->width, own_column = slots;
    for (int i = 0; i < graph->inputs; i++) /* with an index, the graph writes its own rows into the slots */
        if (graph->tensors[i].role == QNN_INDEX && graph->tensors[i].group == mask->group) {
            slots = columns;
            own_column = step.start;
        }
    for (size_t at = 0; at < mask->count; at++) qnn_put(mask->storage, data, at, -1e9);
    for (int row = 0; row < graph->width; row++) {
        int token = qnn_token_in(step, row), window = qnn_groups[mask->group].window;
        size_t first = (size_t)row * (size_t)columns;
        qnn_put(mask->storage, data, first + (size_t)(own_column + (token < 0 && QNN_HAS_STATES ? step.first_row : row)), 0);
        for (int seen = token - 1; seen >= 0 && seen >= step.start - slots && (!window || token - seen < window); seen--) {
            int column = seen < step.start ? seen % slots : own_column + step.first_row + seen - step.start;
            qnn_put(mask->storage, data, first + (size_t)column, 0);
        }
    }
}

/* Fills a cos table, a sin table or position ids. Pad rows have position 0. */
static inline void qnn_fill_rope(const qnn_graph *graph, const qnn_tensor *table, void *data, qnn_step step) {
    const qnn_group *group = &qnn_groups[table->group];
    size_t pairs = table->count / (size_t)graph->width;
    for (int row = 0; row < graph->width; row++) {
        float position = (float)(qnn_token_in(step, row) < 0 ? 0 : qnn_token_in(step, row));
        for (size_t pair = 0; pair < pairs; pair++) {
            double value = position;
            if (table->role != QNN_POSITIONS) {
                float angle = position * group->frequencies[pair];
                value = group->amplitude * (table->role == QNN_COS ? cos((double)angle) : sin((double)angle));
            }
            qnn_put(table->storage, data, (size_t)row * pairs + pair, value);
        }
    }
}

static inline void qnn_fill_ids(const qnn_graph *graph, const qnn_tensor *ids, void *data, qnn_step step) {
    for (int row = 0; row < graph->width; row++) {
        int token = qnn_token_in(step, row);
        qnn_put(ids->storage, data, (size_t)row, token < 0 ? QNN_PAD_ID : step.ids[token - step.start]);
    }
}

static inline void qnn_fill_embeddings(const qnn_host *host, const qnn_tensor *rows, void *data, qnn_step step) {
    int table = rows->role == QNN_PER_LAYER_EMBEDDING;
    size_t channels = rows->count / (size_t)rows->shape[1];
    qnn_fill_zeros(rows, data);
    for (int i = 0; i < step.count; i++)
        qnn_convert(qnn_tables[table].storage, host->tables[table], (size_t)step.ids[i] * channels, rows->storage, data,
                    (size_t)(step.first_row + i) * channels, channels);
}

/* Fills all inputs of a shard, after the shards before it have run. Returns the buffers of its tensors. */
static inline void **qnn_fill_inputs(qnn_host *host, qnn_step step, int shard) {
    const qnn_graph *graph = qnn_graph_of(step, shard);
    void **buffers = host->buffers[step.pipeline][shard - 1];
    for (int i = 0; i < graph->inputs; i++) {
        const qnn_tensor *input = &graph->tensors[i];
        switch (input->role) {
        case QNN_IDS: qnn_fill_ids(graph, input, buffers[i], step); break;
        case QNN_EMBEDDING:
        case QNN_PER_LAYER_EMBEDDING: qnn_fill_embeddings(host, input, buffers[i], step); break;
        case QNN_MASK: qnn_fill_mask(graph, input, buffers[i], step); break;
        case QNN_COS:
        case QNN_SIN:
        case QNN_POSITIONS: qnn_fill_rope(graph, input, buffers[i], step); break;
        case QNN_INDEX: qnn_put(input->storage, buffers[i], 0, step.start); break;
        case QNN_HIDDEN:
        case QNN_CARRIED:
            qnn_convert(qnn_graph_of(step, input->from_shard)->tensors[input->from_tensor].storage,
                        host->buffers[step.pipeline][input->from_shard - 1][input->from_tensor], 0, input->storage,
                        buffers[i], 0, input->count);
            break;
        default: break; /* the cache and the states are there already, and inputs for images stay zero */
        }
    }
    return buffers;
}

/* ---- The cache ---- */

/* One row of a key or value output, into one slot of a cache input. */
static inline void qnn_store_row(const qnn_tensor *rows, const void *source, size_t row, const qnn_tensor *cache,
                                 void *target, size_t slot) {
    size_t width = (size_t)rows->shape[rows->time_axis], slots = (size_t)cache->shape[cache->time_axis];
    size_t run = rows->time_axis == 2 ? (size_t)rows->shape[3] : 1; /* values that lie side by side */
    for (size_t line = 0; line < rows->count / width / run; line++)
        qnn_convert(rows->storage, source, (line * width + row) * run, cache->storage, target,
                    (line * slots + slot) * run, run);
}

/* The new keys or values of a step that belong in one cache input, of any of the shard's graphs. */
static inline void qnn_store_rows(const qnn_host *host, qnn_step step, int shard, const qnn_tensor *cache, void *data) {
    const qnn_graph *ran = qnn_graph_of(step, shard);
    int slots = (int)cache->shape[cache->time_axis];
    for (int i = ran->inputs; i < ran->inputs + ran->outputs; i++) {
        const qnn_tensor *rows = &ran->tensors[i];
        if (rows->role != cache->role || rows->layer != cache->layer || rows->first_head != cache->first_head) continue;
        for (int token = step.start; token < step.start + step.count && (cache->group || token < slots); token++)
            qnn_store_row(rows, host->buffers[step.pipeline][shard - 1][i], (size_t)(step.first_row + token - step.start),
                          cache, data, (size_t)(token % slots));
    }
}

/* The state that a step has left, into the input for it of any of the shard's graphs. */
static inline void qnn_store_state(const qnn_host *host, qnn_step step, int shard, const qnn_tensor *state, void *data) {
    const qnn_graph *ran = qnn_graph_of(step, shard);
    for (int i = ran->inputs; i < ran->inputs + ran->outputs; i++)
        if (ran->tensors[i].role == state->role && ran->tensors[i].layer == state->layer)
            qnn_convert(ran->tensors[i].storage, host->buffers[step.pipeline][shard - 1][i], 0, state->storage, data, 0,
                        state->count);
}

/* Call it once all shards of a step have run. Every graph has a cache and states of its own, and all are updated. */
static inline void qnn_update_cache(qnn_host *host, qnn_step step) {
    for (int pipeline = 0; pipeline < QNN_PIPELINES; pipeline++)
        for (int shard = 1; shard <= QNN_SHARDS; shard++) {
            const qnn_graph *graph = &qnn_graphs[pipeline][shard - 1];
            for (int i = 0; i < graph->inputs; i++)
                if (graph->tensors[i].role == QNN_KEY || graph->tensors[i].role == QNN_VALUE)
                    qnn_store_rows(host, step, shard, &graph->tensors[i], host->buffers[pipeline][shard - 1][i]);
                else if (graph->tensors[i].role == QNN_CONV_STATE || graph->tensors[i].role == QNN_RECURRENT_STATE)
                    qnn_store_state(host, step, shard, &graph->tensors[i], host->buffers[pipeline][shard - 1][i]);
        }
    host->tokens = step.start + step.count;
}

/* ---- The result ---- */

/* The QNN_VOCABULARY logits for the token after the step. Returns the id with the highest. */
static inline int32_t qnn_read_logits(const qnn_host *host, qnn_step step, float *logits) {
    const qnn_graph *graph = qnn_graph_of(step, QNN_SHARDS);
    int i = graph->inputs;
    while (graph->tensors[i].role != QNN_LOGITS) i++;
    const qnn_tensor *tensor = &graph->tensors[i];
    size_t row = tensor->count > QNN_VOCABULARY ? (size_t)(step.first_row + step.count - 1) : 0;
    int32_t best = 0;
    for (int32_t id = 0; id < QNN_VOCABULARY; id++) {
        const void *data = host->buffers[step.pipeline][QNN_SHARDS - 1][i];
        logits[id] = (float)qnn_get(tensor->storage, data, row * QNN_VOCABULARY + (size_t)id);
        if (logits[id] > logits[best]) best = id;
    }
    return best;
}

static inline int qnn_is_stop(int32_t id) {
    for (const int32_t *stop = qnn_stop_ids; *stop >= 0; stop++)
        if (*stop == id) return 1;
    return 0;
}

/* ---- Buffers ---- */

/* Starts a new conversation. */
static inline void qnn_reset(qnn_host *host) {
    for (int at = 0; at < QNN_PIPELINES * QNN_SHARDS; at++) {
        const qnn_graph *graph = &qnn_graphs[at / QNN_SHARDS][at % QNN_SHARDS];
        for (int i = 0; i < graph->inputs; i++)
            qnn_fill_zeros(&graph->tensors[i], host->buffers[at / QNN_SHARDS][at % QNN_SHARDS][i]);
    }
    host->tokens = 0;
}

static inline void qnn_close(qnn_host *host) {
    for (int at = 0; at < QNN_PIPELINES * QNN_SHARDS; at++)
        for (int i = 0; i < QNN_MOST_TENSORS; i++) free(host->buffers[at / QNN_SHARDS][at % QNN_SHARDS][i]);
    memset(host, 0, sizeof *host);
}

/* Returns 0, or -1 if memory runs out. */
static inline int qnn_open(qnn_host *host) {
    memset(host, 0, sizeof *host);
    for (int at = 0; at < QNN_PIPELINES * QNN_SHARDS; at++) {
        const qnn_graph *graph = &qnn_graphs[at / QNN_SHARDS][at % QNN_SHARDS];
        for (int i = 0; i < graph->inputs + graph->outputs; i++)
            if (!(host->buffers[at / QNN_SHARDS][at % QNN_SHARDS][i] = malloc(graph->tensors[i].bytes))) {
                qnn_close(host);
                return -1;
            }
    }
    qnn_reset(host);
    return 0;
}

#endif
