/* Writes the dump that `qnn-runner parity --dump` reads. C99 or C++, header only.
 *
 *     qnn_dump dump = {"/data/local/tmp/dump", 0, -1, 1};
 *     qnn_dump_tensor(&dump, step, shard, QNN_DUMP_IN, name, data, bytes);    before each call, for each input
 *     qnn_dump_tensor(&dump, step, shard, QNN_DUMP_OUT, name, data, bytes);   after it, for each output
 *
 * A step is one pass through the shards and counts from 0. Shards count from 1.
 */
#ifndef QNN_DUMP_H
#define QNN_DUMP_H

#include <errno.h>
#include <stdio.h>
#include <string.h>
#ifdef _WIN32
#include <direct.h>
#define QNN_DUMP_MKDIR(path) _mkdir(path)
#else
#include <sys/stat.h>
#define QNN_DUMP_MKDIR(path) mkdir(path, 0777)
#endif

typedef struct {
    const char *folder;
    int first_step;
    int last_step;    /* -1 for no end */
    int cache_inputs; /* 0 leaves out inputs named past_*, which are nearly all of a dump's size */
} qnn_dump;

typedef enum { QNN_DUMP_IN, QNN_DUMP_OUT } qnn_dump_side;

/* Returns 0 if the tensor was written or is not wanted, and otherwise -1 with errno set. */
static inline int qnn_dump_tensor(const qnn_dump *dump, int step, int shard, qnn_dump_side side, const char *name,
                                  const void *data, size_t bytes) {
    char path[4096];
    if (step < dump->first_step || (dump->last_step >= 0 && step > dump->last_step)) return 0;
    if (side == QNN_DUMP_IN && !dump->cache_inputs && strncmp(name, "past_", 5) == 0) return 0;

    int length = snprintf(path, sizeof path, "%s/step_%04d/shard_%d/%s/%s.raw", dump->folder, step, shard,
                          side == QNN_DUMP_IN ? "in" : "out", name);
    if (length < 0 || (size_t)length >= sizeof path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    char *file_name = path + length - strlen(name) - strlen(".raw");
    for (char *c = path + 1; *c; c++) {
        if (c >= file_name && strchr("/\\:", *c)) {
            *c = '_';
        } else if (*c == '/') {
            *c = '\0';
            QNN_DUMP_MKDIR(path); /* a failure that matters shows in fopen */
            *c = '/';
        }
    }

    FILE *file = fopen(path, "wb");
    if (!file) return -1;
    size_t written = fwrite(data, 1, bytes, file);
    return fclose(file) == 0 && written == bytes ? 0 : -1;
}

#endif
