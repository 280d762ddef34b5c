/* The read kernel. Only module.c knows Python. No offset or length from a file is trusted. */
#ifndef ROLLOUTSTORE_KERNEL_H
#define ROLLOUTSTORE_KERNEL_H

#include "machine.h"

/* The same numbers as in source.py. */
typedef enum { OK, BAD_CHECKSUM, BAD_ENCODING, BAD_ROW, NO_MEMORY } Status;
typedef enum { FLAT, BITS, RAW_CHUNKS, LZ4_CHUNKS, KEYFRAME_CHUNKS } Layout;
typedef enum { COPY, UINT8_TO_UINT8, UINT8_TO_FLOAT32, FLOAT16_TO_FLOAT32 } Operation;

/* crc32c.c */
void crc32c_init(void);
uint32_t crc32c(uint32_t so_far, const uint8_t *data, size_t size); /* so_far is 0 at the start */
/* The checksum of three parts' checksums, which a CPU computes side by side. The last part has what is left over. */
uint32_t crc32c_of_thirds(const uint8_t *data, size_t size);

/* lz4.c: a Blosc frame of unshuffled LZ4 blocks, decoded as far as it is needed. */
typedef struct {
    const uint8_t *data;
    size_t size, decoded_size, block_size;
    uint8_t *out, *out_limit; /* anything below out_limit may be overwritten */
    size_t done;
    const uint8_t *in, *in_end; /* what is left of the current block */
} Frame;

void lz4_init(void);
bool frame_open(Frame *frame, const uint8_t *data, size_t size, size_t decoded_size, uint8_t *out,
                uint8_t *out_limit);
bool frame_decode(Frame *frame, size_t wanted);

/* keyframe_encode.c. `pixel` is the number of bytes after which flat colour repeats. */
size_t keyframe_bound(size_t chunk_rows, size_t row_bytes);
/* Returns the chunk's size, or 0 without memory. Rows past `count` repeat the last. */
size_t keyframe_encode(const uint8_t *rows, size_t count, size_t chunk_rows, size_t row_bytes, size_t pixel,
                       uint8_t *out);

/* keyframe_decode.c: a row needs the chunk's head, which ends with the key frames, and its own record.
   After the body comes a running checksum for each KEY_BLOCK bytes of it. */
enum { KEY_BLOCK = 1 << 14, MAX_KEY_ROW = 1 << 26 };

typedef struct {
    const uint8_t *data;
    size_t size, body_size, head_size, keys, row_bytes;
} KeyChunk;

bool keyframe_open(KeyChunk *chunk, const uint8_t *data, size_t size, size_t rows, size_t row_bytes);
bool keyframe_find(const KeyChunk *chunk, size_t row, size_t *start, size_t *end);
bool keyframe_decode(const KeyChunk *chunk, size_t start, size_t end, uint8_t *row);

/* render.c: pictures that are cropped, resized or jittered. rendering.py describes the members. */
enum { MAX_SIDE = 1 << 20, MAX_CHANNELS = 1 << 12, MAX_FACTOR = 7 };

typedef struct {
    float top, left, height, width, brightness, contrast, saturation, hue;
} View;

typedef struct {
    size_t stored_height, stored_width, channels, item;
    bool is_planar, blends;
    size_t height, width, place_top, place_left, place_height, place_width;
    const View *views; /* each is for equally many rows of the batch */
    size_t view_count;
} Rendering;

typedef struct Renderer Renderer; /* a Rendering with its scratch memory, for one thread */

/* convert.c: what happens to rows on their way into the batch. */
typedef struct {
    Operation operation;
    size_t channels; /* above 1, a row of [pixels, channels] becomes [channels, pixels] */
    float scale;
    bool streams; /* whether to write past the cache, which finish_streaming must follow */
    Renderer *renderer; /* if there is one, it comes first */
} Conversion;

INLINE bool is_plain_copy(const Conversion *conversion) {
    return conversion->operation == COPY && !conversion->renderer;
}

size_t converted_size(const Conversion *conversion, size_t row_bytes);
void convert_rows(const Conversion *conversion, const uint8_t *in, size_t rows, size_t row_bytes, uint8_t *out);
void finish_streaming(void);

/* render.c again. A Renderer may be made only of a Rendering that fits. It is NULL without memory. */
bool rendering_fits(const Rendering *plan, const Conversion *conversion, size_t row_bytes, size_t rows);
size_t rendered_size(const Rendering *plan);
Renderer *new_renderer(const Rendering *plan, const uint8_t *batch, size_t batch_bytes);
void free_renderer(Renderer *renderer);
const Rendering *plan_of(const Renderer *renderer);
void render_rows(const Conversion *conversion, const uint8_t *in, size_t rows, size_t row_bytes, uint8_t *out);

/* frames.c: the frame at each of `offsets` in `data` becomes row `places[i]` of `out`. */
enum { FRAME_HEADER = 64 };

typedef struct {
    const uint8_t *data;
    size_t size, height, width, channels, count;
    const int64_t *offsets, *places;
    const uint64_t *keys; /* unless NULL, a frame is served only if it has its key and passes its checksum */
    Conversion conversion;
    uint8_t *out;
    uint8_t *served; /* the result, for each */
} Frames;

uint32_t frame_checksum(const uint8_t *frame, size_t size);
Status serve_frames(const Frames *job);

/* gather.c: one column in one mapped file. */
typedef struct {
    Layout layout;
    const uint8_t *data;
    size_t size, rows, row_bytes;
    size_t offset;  /* FLAT and BITS: of row 0 */
    size_t unit;    /* FLAT and BITS: log2 of the bytes in a block. Chunks: rows in a chunk */
    const uint8_t *table; /* a uint32 checksum a block, or a uint64 offset and size a chunk */
    const uint8_t *expected; /* NULL, or the uint32 checksum that each chunk must have */
    volatile uint8_t *checked; /* a flag a block or chunk. Threads may race to set one */
} Source;

/* A key-frame chunk has a flag for its head, and then one for each of its blocks. They begin here. */
INLINE size_t first_key_flag(size_t chunk, size_t offset) { return 2 * chunk + offset / KEY_BLOCK; }

/* `runs` runs of `count` consecutive rows each, written one after another.
   A row of SKIP leaves its run's output as it is, and any other negative row gives zeros. */
enum { SKIP = -2 };

typedef struct {
    const Source *const *sources; /* one a run; NULL where the row is negative */
    const int64_t *rows;
    size_t runs, count, row_bytes;
    size_t revisit; /* how many rows back a later run may start */
    Conversion conversion;
    uint8_t *out;
    bool reads_ahead;
    size_t decoded_bytes, failed_run; /* results */
} Gather;

Status gather(Gather *job);

/* 32 well-mixed bits for each value. */
INLINE uint64_t scramble(uint64_t value) {
    value *= 0x9E3779B97F4A7C15u;
    return (value ^ value >> 32) * 0xD6E8FEB86659FD93u >> 32;
}

/* items.c: copies a row that has at most `wanted` items and pads it with zeros, or else picks that many distinct items.
 * `items` is below 2 ** 32, and `scratch` has room for wanted + items / 32 + 1 numbers. */
void pick_items(const uint8_t *row, size_t items, size_t item_bytes, uint64_t key, size_t wanted, uint32_t *scratch,
                uint8_t *out);

/* draw.c: index arithmetic for samplers. */
void permute(int64_t *indices, size_t count, uint64_t size, uint64_t key);
void locate(const int64_t *bounds, size_t bound_count, const int64_t *indices, size_t count, int64_t *out);
size_t tree_size(size_t leaves);
void tree_set(double *tree, size_t leaves, const int64_t *indices, const double *values, size_t count);
void tree_draw(const double *tree, size_t leaves, double *fractions, size_t count, int64_t *out);

#endif
