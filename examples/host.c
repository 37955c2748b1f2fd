/* A whole host, on the headers that `qnn-runner header BUNDLE -o DIR` writes. It answers greedily, and writes a dump.
 *
 *     cc -I DIR -I ONNXRUNTIME/include host.c run_on_onnxruntime.c -lonnxruntime -lm -o host
 *     cd BUNDLE && host DUMP_FOLDER MOST_TOKENS ID ID ID...
 */
#include "qnn_dump.h"
#include "qnn_host.h"

/* Runs one graph on the buffers of its tensors. In an app, this is the call to QNN. */
void run_graph(const qnn_graph *graph, void **buffers);

static qnn_host host;
static qnn_dump dump = {NULL, 0, -1, 1};
static int steps;

static void dump_call(const qnn_graph *graph, void **buffers) {
    for (int i = 0; i < graph->inputs + graph->outputs; i++) {
        qnn_dump_side side = i < graph->inputs ? QNN_DUMP_IN : QNN_DUMP_OUT;
        const qnn_tensor *tensor = &graph->tensors[i];
        if (qnn_dump_tensor(&dump, steps, graph->shard, side, tensor->name, buffers[i], tensor->bytes)) perror("dump");
    }
}

/* Feeds some ids, and returns the best next one, or -1 if the context is full. */
static int32_t feed(const int32_t *ids, int count) {
    static float logits[QNN_VOCABULARY];
    qnn_step step = qnn_plan(&host, ids, count);
    if (step.count == 0) return -1;
    for (int shard = 1; shard <= QNN_SHARDS; shard++) {
        void **buffers = qnn_fill_inputs(&host, step, shard);
        run_graph(qnn_graph_of(step, shard), buffers);
        dump_call(qnn_graph_of(step, shard), buffers);
    }
    qnn_update_cache(&host, step);
    steps++;
    return step.count < count ? feed(ids + step.count, count - step.count) : qnn_read_logits(&host, step, logits);
}

int main(int argc, char **argv) {
    static int32_t prompt[QNN_CONTEXT];
    int length = argc - 3;
    if (length < 1 || length > QNN_CONTEXT || qnn_open(&host)) {
        fprintf(stderr, "usage: host DUMP_FOLDER MOST_TOKENS ID ID ID...\n");
        return 2;
    }
    dump.folder = argv[1];
    for (int i = 0; i < length; i++) prompt[i] = atoi(argv[3 + i]);
    int32_t token = feed(prompt, length);
    for (int left = atoi(argv[2]); left > 0 && token >= 0; left--) {
        printf("%d\n", (int)token);
        token = left == 1 || qnn_is_stop(token) ? -1 : feed(&token, 1);
    }
    qnn_close(&host);
    return 0;
}
