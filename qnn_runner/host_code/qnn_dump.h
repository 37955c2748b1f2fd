/* Writes the dump that `qnn-runner parity --dump` reads. C99 or C++, header only.
 *
 * Into one file, which is small and survives a crash. It keeps a copy of each tensor in memory:
 *
 *     qnn_dump_file dump;
 *     qnn_dump_open(&dump, "/data/local/tmp/run.qnndump");
 *     qnn_dump_append(&dump, step, shard, QNN_DUMP_IN, name, data, bytes);    before each call, for each input
 *     qnn_dump_append(&dump, step, shard, QNN_DUMP_OUT, name, data, bytes);   after it, for each output
 *     qnn_dump_close(&dump);
 *
 * Or into a folder, with a file for each tensor:
 *
 *     qnn_dump dump = {"/data/local/tmp/dump", 0, -1, 1};
 *     qnn_dump_tensor(&dump, step, shard, side, name, data, bytes);
 *
 * A step is one pass through the shards and counts from 0. Shards count from 1, and an image encoder is shard 0.
 */
#ifndef QNN_DUMP_H
#define QNN_DUMP_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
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

/* --- One file. Each record holds what differs from the tensor's last version, once that has been moved to fit. --- */

typedef struct {
    char *label;
    unsigned char *last;
} qnn_dump_track;

typedef struct {
    FILE *file;
    qnn_dump_track *tracks;
    size_t count, next; /* tensors come in the same order in each step, so the search starts at the next */
    uint32_t low, high; /* Adler-32 of the record so far */
} qnn_dump_file;

static inline void qnn_dump_put_(qnn_dump_file *dump, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        dump->low = (dump->low + ((const unsigned char *)data)[i]) % 65521;
        dump->high = (dump->high + dump->low) % 65521;
    }
    fwrite(data, 1, bytes, dump->file);
}

static inline void qnn_dump_number_(qnn_dump_file *dump, size_t number) {
    unsigned char bytes[4];
    for (int i = 0; i < 4; i++) bytes[i] = (unsigned char)(number >> 8 * i);
    qnn_dump_put_(dump, bytes, 4);
}

/* The next run of changed bytes from *start on, with gaps of up to 7 bytes. Its length is 0 at the end. */
static inline size_t qnn_dump_run_(const unsigned char *old, const unsigned char *now, size_t bytes, size_t shift,
                                   size_t *start) {
    size_t at = *start, last;
    for (;;) {
        size_t from = at + shift < bytes ? at + shift : at + shift - bytes;
        if (at >= bytes) return 0;
        if (at + 64 <= bytes && from + 64 <= bytes && memcmp(old + from, now + at, 64) == 0) at += 64;
        else if (old[from] == now[at]) at++;
        else break;
    }
    for (*start = last = at; at < bytes && at <= last + 8; at++)
        if (old[at + shift < bytes ? at + shift : at + shift - bytes] != now[at]) last = at;
    return last + 1 - *start;
}

static inline size_t qnn_dump_changes_(const unsigned char *old, const unsigned char *now, size_t bytes, size_t shift,
                                       size_t *runs) {
    size_t changed = 0;
    *runs = 0;
    for (size_t at = 0, length; (length = qnn_dump_run_(old, now, bytes, shift, &at)) > 0; at += length, ++*runs)
        changed += length;
    return changed;
}

/* A host that rolls its cache has moved every row by the same distance. A few changed places are looked for nearby. */
static inline size_t qnn_dump_shift_(const unsigned char *old, const unsigned char *now, size_t bytes) {
    size_t runs, best = 0, least = qnn_dump_changes_(old, now, bytes, 0, &runs);
    for (size_t quarter = 0; quarter < 4 && least > bytes / 64 + 16; quarter++) {
        size_t at = bytes / 4 * quarter, shift = 0, changed;
        if (qnn_dump_run_(old, now, bytes, 0, &at) == 0 || at + 16 > bytes) break;
        for (size_t far = 1; far <= 65536 && far < bytes && !shift; far++) {
            if (at + far + 16 <= bytes && memcmp(old + at + far, now + at, 16) == 0) shift = far;
            else if (far <= at && memcmp(old + at - far, now + at, 16) == 0) shift = bytes - far;
        }
        if (shift && (changed = qnn_dump_changes_(old, now, bytes, shift, &runs)) < least) best = shift, least = changed;
    }
    return best;
}

static inline qnn_dump_track *qnn_dump_track_(qnn_dump_file *dump, const char *label, size_t bytes) {
    for (size_t i = 0; i < dump->count; i++) {
        qnn_dump_track *track = &dump->tracks[(dump->next + i) % dump->count];
        if (strcmp(track->label, label) == 0) return track;
    }
    qnn_dump_track track = {(char *)malloc(strlen(label) + 1), (unsigned char *)calloc(bytes + 1, 1)};
    void *more = track.label && track.last ? realloc(dump->tracks, (dump->count + 1) * sizeof track) : NULL;
    if (!more) {
        free(track.label);
        free(track.last);
        return NULL;
    }
    strcpy(track.label, label);
    dump->tracks = (qnn_dump_track *)more;
    dump->tracks[dump->count] = track;
    return &dump->tracks[dump->count++];
}

/* These three return 0, or -1 with errno set. */
static inline int qnn_dump_open(qnn_dump_file *dump, const char *path) {
    memset(dump, 0, sizeof *dump);
    dump->file = fopen(path, "wb");
    return dump->file && fwrite("QNNDUMP\1", 1, 8, dump->file) == 8 ? 0 : -1;
}

static inline int qnn_dump_append(qnn_dump_file *dump, int step, int shard, qnn_dump_side side, const char *name,
                                  const void *data, size_t bytes) {
    char label[1024];
    int length = snprintf(label, sizeof label, "%d %s %llu %s", shard, side == QNN_DUMP_IN ? "in" : "out",
                          (unsigned long long)bytes, name);
    if (!dump->file || step < 0 || shard < 0 || length < 0 || (size_t)length >= sizeof label || bytes > INT32_MAX) {
        errno = EINVAL;
        return -1;
    }
    size_t known = dump->count;
    qnn_dump_track *track = qnn_dump_track_(dump, label, bytes);
    if (!track) return -1;
    const unsigned char *old = track->last, *now = (const unsigned char *)data;
    size_t number = (size_t)(track - dump->tracks), named = number < known ? 0 : (size_t)length;
    size_t runs, shift = named ? 0 : qnn_dump_shift_(old, now, bytes);
    size_t changed = qnn_dump_changes_(old, now, bytes, shift, &runs);

    size_t header[6] = {number, (size_t)step, shift, runs, changed, named};
    dump->low = 1, dump->high = 0, dump->next = number + 1;
    for (int i = 0; i < 6; i++) qnn_dump_number_(dump, header[i]);
    qnn_dump_put_(dump, label, named);
    for (size_t at = 0, size; (size = qnn_dump_run_(old, now, bytes, shift, &at)) > 0; at += size) {
        qnn_dump_number_(dump, at);
        qnn_dump_number_(dump, size);
    }
    for (size_t at = 0, size; (size = qnn_dump_run_(old, now, bytes, shift, &at)) > 0; at += size)
        qnn_dump_put_(dump, now + at, size);
    qnn_dump_number_(dump, dump->high << 16 | dump->low);
    memcpy(track->last, now, bytes);
    return fflush(dump->file) == 0 && !ferror(dump->file) ? 0 : -1;
}

static inline int qnn_dump_close(qnn_dump_file *dump) {
    int status = dump->file && fclose(dump->file) == 0 ? 0 : -1;
    for (size_t i = 0; i < dump->count; i++) {
        free(dump->tracks[i].label);
        free(dump->tracks[i].last);
    }
    free(dump->tracks);
    memset(dump, 0, sizeof *dump);
    return status;
}

#endif
