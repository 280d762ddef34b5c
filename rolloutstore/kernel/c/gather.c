/* Copies runs of rows out of mapped files, checking each block or chunk on its first use. */
#include <stdlib.h>

#include "kernel.h"

enum { MAX_CACHED = 66, PREFETCH_RUNS = 16, PREFETCH_BYTES = 4096 };
/* An output this large leaves the cache before it is used, so reading each line in before writing it is waste. */
enum { STREAM_BYTES = 1 << 22, STREAM_RUN_BYTES = 2048, SMALL_ROW_BYTES = 1 << 14 };

/* What has been decoded and may be needed again: an LZ4 chunk, or one row of a key-frame chunk. */
typedef struct {
    const Source *source;
    size_t number, capacity;
    uint8_t *scratch;
    Frame frame;
    const uint8_t *row;
} Cached;

static bool reserve(Cached *cached, size_t size) {
    if (cached->capacity >= size) return true;
    free(cached->scratch);
    return (cached->scratch = malloc(cached->capacity = size)) != NULL;
}

/* A chunk's bytes, less the checksum that follows them. They have not been checked. */
INLINE bool locate_chunk(const Source *source, size_t chunk, const uint8_t **data, size_t *size) {
    uint64_t offset = load64(source->table + 16 * chunk), stored = load64(source->table + 16 * chunk + 8);
    if (offset > source->size || stored > source->size - offset || stored < 4) return false;
    *data = source->data + offset;
    *size = stored - 4;
    return true;
}

INLINE volatile uint8_t *key_flags(const Source *source, size_t chunk, const uint8_t *data) {
    return source->checked + first_key_flag(chunk, (size_t)(data - source->data));
}

/* The bytes of the block or chunk that holds a row, or false if it has been read before. */
static bool unread_bytes(const Source *source, size_t row, size_t *start, size_t *end) {
    bool chunked = source->layout > BITS;
    size_t byte = source->offset + row * source->row_bytes / (source->layout == BITS ? 8 : 1);
    size_t unit = chunked ? row / source->unit : byte >> source->unit;
    if (row >= source->rows || source->checked[unit]) return false;
    *start = chunked ? load64(source->table + 16 * unit) : unit << source->unit;
    *end = *start + (chunked ? load64(source->table + 16 * unit + 8) : (size_t)1 << source->unit);
    *end = smaller(*end, source->size);
    return *start < *end;
}

/* Where key frames and records lie is known only once the chunk's two ends have arrived, so it takes two turns. */
static void advise_key_rows(const Source *source, size_t row, size_t count, int turn) {
    const uint8_t *data;
    size_t number = row / source->unit, first = row % source->unit, size, start, end, last_start;
    if (row >= source->rows || !locate_chunk(source, number, &data, &size)) return;
    volatile uint8_t *flags = key_flags(source, number, data);
    KeyChunk chunk;
    if (turn == 0 && !flags[0]) {
        advise_needed(data, smaller(size, KEY_BLOCK));
        advise_needed(data + size - size / (KEY_BLOCK / 4), size / (KEY_BLOCK / 4) + 4);
    } else if (turn == 1 && keyframe_open(&chunk, data, size, source->unit, source->row_bytes)) {
        if (!flags[0]) advise_needed(data, smaller(size, chunk.head_size + KEY_BLOCK));
        if (!keyframe_find(&chunk, first, &start, &end) || flags[1 + start / KEY_BLOCK]) return;
        if (!keyframe_find(&chunk, smaller(first + count, source->unit) - 1, &last_start, &end) || end < start) return;
        start -= start % KEY_BLOCK;
        advise_needed(data + start, smaller(size, end + KEY_BLOCK) - start);
    }
}

/* A first use may mean a cold cache. The disk then gets all runs at once, instead of one page fault at a time. */
static void read_ahead(Gather *job) {
    const uint8_t *asked = NULL;
    job->reads_ahead = true;
    for (int turn = 0; turn < 2; turn++)
        for (size_t run = 0; run < job->runs; run++) {
            const Source *source = job->sources[run];
            if (!source) continue;
            size_t row = (size_t)job->rows[run], start, end, last_start, last_end;
            if (source->layout == KEYFRAME_CHUNKS) {
                advise_key_rows(source, row, job->count, turn);
            } else if (turn == 0 && unread_bytes(source, row, &start, &end)) {
                if (unread_bytes(source, row + job->count - 1, &last_start, &last_end)) end = larger(end, last_end);
                if (source->data + start != asked) advise_needed(asked = source->data + start, end - start);
            }
        }
}

/* Sets the flag if the bytes, after others whose checksum was `so_far`, have this checksum. */
static bool check(Gather *job, volatile uint8_t *flag, uint32_t so_far, const uint8_t *data, size_t size,
                  const uint8_t *checksum) {
    if (!job->reads_ahead) read_ahead(job);
    if (crc32c(so_far, data, size) != load32(checksum)) return false;
    *flag = 1;
    return true;
}

INLINE bool check_blocks(Gather *job, const Source *source, size_t first_byte, size_t last_byte) {
    for (size_t block = first_byte >> source->unit; block <= last_byte >> source->unit; block++) {
        if (LIKELY(source->checked[block])) continue;
        size_t start = block << source->unit, size = smaller((size_t)1 << source->unit, source->size - start);
        const uint8_t *checksum = source->table + 4 * block;
        if (!check(job, source->checked + block, 0, source->data + start, size, checksum)) return false;
    }
    return true;
}

INLINE Status read_flat(Gather *job, const Source *source, size_t row, size_t count, uint8_t *out) {
    size_t start = source->offset + row * job->row_bytes, size = count * job->row_bytes;
    if (!check_blocks(job, source, start, start + size - 1)) return BAD_CHECKSUM;
    if (is_plain_copy(&job->conversion) && !job->conversion.streams) memcpy(out, source->data + start, size);
    else convert_rows(&job->conversion, source->data + start, count, job->row_bytes, out);
    return OK;
}

INLINE Status read_bits(Gather *job, const Source *source, size_t row, size_t count, uint8_t *out) {
    size_t first = 8 * source->offset + row * job->row_bytes, size = count * job->row_bytes;
    if (!check_blocks(job, source, first / 8, (first + size - 1) / 8)) return BAD_CHECKSUM;
    const uint8_t *data = source->data;
    for (size_t bit = first; bit < first + size; bit++) *out++ = data[bit / 8] >> bit % 8 & 1;
    return OK;
}

/* Whether a chunk's own checksum is the one that the manifest vouches for. */
INLINE bool is_expected(const Source *source, size_t chunk, const uint8_t *checksum) {
    return !source->expected || load32(source->expected + 4 * chunk) == load32(checksum);
}

static Status find_chunk(Gather *job, const Source *source, size_t chunk, const uint8_t **data, size_t *size) {
    if (!locate_chunk(source, chunk, data, size)) return BAD_ENCODING;
    if (source->checked[chunk]) return OK;
    if (!job->reads_ahead) read_ahead(job); /* before the checksum's page is touched */
    const uint8_t *checksum = *data + *size;
    if (!is_expected(source, chunk, checksum)) return BAD_CHECKSUM;
    return check(job, source->checked + chunk, 0, *data, *size, checksum) ? OK : BAD_CHECKSUM;
}

static Status decode(Gather *job, Frame *frame, size_t wanted) {
    size_t before = frame->done;
    if (!frame_decode(frame, wanted)) return BAD_ENCODING;
    job->decoded_bytes += frame->done - before;
    return OK;
}

/* Rows [first, first + count) of one chunk. */
static Status read_chunk(Gather *job, Cached *cache, const Source *source, size_t chunk, size_t first,
                         size_t count, uint8_t *out) {
    const uint8_t *data;
    size_t size, row_bytes = job->row_bytes, chunk_bytes = source->unit * row_bytes;
    Status status = find_chunk(job, source, chunk, &data, &size);
    if (status) return status;
    if (source->layout == RAW_CHUNKS) {
        if (size != chunk_bytes) return BAD_ENCODING;
        convert_rows(&job->conversion, data + first * row_bytes, count, row_bytes, out);
        return OK;
    }
    if (first == 0 && is_plain_copy(&job->conversion) && !job->revisit) {
        Frame frame;
        if (!frame_open(&frame, data, size, chunk_bytes, out, out + count * row_bytes)) return BAD_ENCODING;
        return decode(job, &frame, count * row_bytes);
    }
    Cached *cached = cache + chunk % smaller((job->revisit + source->unit - 1) / source->unit + 1, MAX_CACHED);
    if (cached->source != source || cached->number != chunk) {
        if (!reserve(cached, chunk_bytes)) return NO_MEMORY;
        if (!frame_open(&cached->frame, data, size, chunk_bytes, cached->scratch, cached->scratch + chunk_bytes))
            return BAD_ENCODING;
        cached->source = source;
        cached->number = chunk;
    }
    status = decode(job, &cached->frame, (first + count) * row_bytes);
    if (!status) convert_rows(&job->conversion, cached->scratch + first * row_bytes, count, row_bytes, out);
    return status;
}

INLINE bool check_key_blocks(Gather *job, volatile uint8_t *flags, const KeyChunk *chunk, size_t start, size_t end) {
    for (size_t block = start / KEY_BLOCK; block * KEY_BLOCK < end; block++) {
        if (LIKELY(flags[1 + block])) continue;
        const uint8_t *checksum = chunk->data + chunk->body_size + 4 * block;
        size_t size = smaller(KEY_BLOCK, chunk->body_size - block * KEY_BLOCK);
        uint32_t so_far = block ? load32(checksum - 4) : 0;
        if (!check(job, flags + 1 + block, so_far, chunk->data + block * KEY_BLOCK, size, checksum)) return false;
    }
    return true;
}

/* The last running checksum is the body's. Continued over the list of them, it must give the chunk's. */
static Status open_key_chunk(Gather *job, const Source *source, size_t number, KeyChunk *chunk) {
    const uint8_t *data;
    size_t size;
    if (!locate_chunk(source, number, &data, &size)) return BAD_ENCODING;
    volatile uint8_t *flags = key_flags(source, number, data);
    if (!flags[0] && !job->reads_ahead) read_ahead(job);
    if (!keyframe_open(chunk, data, size, source->unit, source->row_bytes)) return BAD_ENCODING;
    if (flags[0]) return OK;
    const uint8_t *checksum = data + size;
    if (crc32c(load32(checksum - 4), data + chunk->body_size, size - chunk->body_size) != load32(checksum) ||
        !is_expected(source, number, checksum) || !check_key_blocks(job, flags, chunk, 0, chunk->head_size))
        return BAD_CHECKSUM;
    flags[0] = 1;
    return OK;
}

/* Where a row's record starts and ends is listed after the count of key frames. No check is needed to prefetch. */
INLINE void prefetch_record(const uint8_t *chunk, size_t row) {
    size_t start = load32(chunk + 4 + 4 * row), end = smaller(load32(chunk + 8 + 4 * row), start + PREFETCH_BYTES);
    for (; start < end + 63; start += 64) prefetch((uintptr_t)chunk + start);
}

/* Rows [first, first + count) of one key-frame chunk. */
static Status read_key_rows(Gather *job, Cached *cache, const Source *source, size_t number, size_t first,
                            size_t count, uint8_t *out) {
    KeyChunk chunk;
    Status status = open_key_chunk(job, source, number, &chunk);
    if (status) return status;
    size_t row_bytes = job->row_bytes, out_bytes = converted_size(&job->conversion, row_bytes), start, end;
    /* Small rows decode faster than memory takes them, so they are streamed out of the nearest cache. */
    bool is_streamed = job->conversion.streams && row_bytes <= SMALL_ROW_BYTES;
    bool is_direct = is_plain_copy(&job->conversion) && !is_streamed;
    for (size_t row = first; row < first + count; row++, out += out_bytes) {
        size_t in_source = number * source->unit + row;
        Cached *cached = cache + (job->revisit ? in_source % smaller(job->revisit + 1, MAX_CACHED) : 0);
        if (cached->source != source || cached->number != in_source) {
            if (row + 1 < first + count) prefetch_record(chunk.data, row + 1);
            if (!keyframe_find(&chunk, row, &start, &end)) return BAD_ENCODING;
            if (!check_key_blocks(job, key_flags(source, number, chunk.data), &chunk, start, end)) return BAD_CHECKSUM;
            if (!is_direct && !reserve(cached, row_bytes)) return NO_MEMORY;
            uint8_t *decoded = is_direct ? out : cached->scratch;
            if (!keyframe_decode(&chunk, start, end, decoded)) return BAD_ENCODING;
            cached->source = source, cached->number = in_source, cached->row = decoded;
            job->decoded_bytes += row_bytes;
        }
        if (cached->row != out) convert_rows(&job->conversion, cached->row, 1, row_bytes, out);
    }
    return OK;
}

static Status read_chunks(Gather *job, Cached *cache, const Source *source, size_t row, size_t count, uint8_t *out) {
    while (count) {
        size_t first = row % source->unit, taken = smaller(count, source->unit - first);
        Status status = (source->layout == KEYFRAME_CHUNKS ? read_key_rows : read_chunk)(
            job, cache, source, row / source->unit, first, taken, out);
        if (status) return status;
        row += taken;
        count -= taken;
        out += taken * converted_size(&job->conversion, job->row_bytes);
    }
    return OK;
}

/* Short runs wait on memory and little else, so later ones are fetched early. */
INLINE void prefetch_run(const Gather *job, size_t run) {
    if (run >= job->runs || job->rows[run] < 0) return;
    const Source *source = job->sources[run];
    if (source->layout > BITS) return;
    size_t start = (size_t)job->rows[run] * job->row_bytes;
    uintptr_t at = (uintptr_t)source->data + source->offset + (source->layout == BITS ? start / 8 : start);
    uintptr_t end = at + (source->layout == BITS ? 1 : smaller(job->count * job->row_bytes, 256));
    for (at &= ~(uintptr_t)63; at < end; at += 64) prefetch(at);
}

/* First the place of a run's record, and when that has arrived, the record. */
INLINE void prefetch_key_run(const Gather *job, size_t run, bool is_next) {
    const Source *source = run < job->runs ? job->sources[run] : NULL;
    if (!source || source->layout != KEYFRAME_CHUNKS) return;
    const uint8_t *data;
    size_t row = (size_t)job->rows[run], number = row / source->unit, size;
    if (row >= source->rows || !locate_chunk(source, number, &data, &size)) return;
    if (!is_next) prefetch((uintptr_t)data), prefetch((uintptr_t)data + 4 + 4 * (row % source->unit));
    else if (key_flags(source, number, data)[0] && size >= 8 + 4 * source->unit)
        prefetch_record(data, row % source->unit);
}

/* Short runs of one chunk are read together, while its key frames are in the cache. NULL keeps the given order. */
static size_t *order_by_chunk(const Gather *job) {
    enum { BUCKETS = 1024, FEWEST_RUNS = 64 };
    const Source *first = job->runs >= FEWEST_RUNS && !job->revisit ? job->sources[0] : NULL;
    size_t *order = first && first->layout == KEYFRAME_CHUNKS ? malloc(2 * job->runs * sizeof *order) : NULL;
    if (!order) return NULL;
    size_t *buckets = order + job->runs, places[BUCKETS + 1] = {0};
    for (size_t run = 0; run < job->runs; run++) {
        size_t of_source = (uintptr_t)job->sources[run] * 0x9E3779B97F4A7C15u >> 40;
        places[1 + (buckets[run] = (of_source + (size_t)job->rows[run] / first->unit) % BUCKETS)]++;
    }
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) places[bucket + 1] += places[bucket];
    for (size_t run = 0; run < job->runs; run++) order[places[buckets[run]]++] = run;
    return order;
}

INLINE size_t run_at(const Gather *job, const size_t *order, size_t turn) {
    return order && turn < job->runs ? order[turn] : turn;
}

Status gather(Gather *job) {
    Cached cache[MAX_CACHED] = {0};
    size_t out_row_bytes = converted_size(&job->conversion, job->row_bytes);
    size_t run_bytes = job->count * out_row_bytes, *order = order_by_chunk(job);
    job->conversion.streams = use_vectors && run_bytes >= STREAM_RUN_BYTES && job->runs * run_bytes >= STREAM_BYTES;
    Status status = OK;
    for (size_t turn = 0, next; turn < job->runs && !status; turn = next) {
        size_t run = run_at(job, order, turn);
        uint8_t *out = job->out + run * run_bytes;
        next = turn + 1;
        prefetch_run(job, turn + PREFETCH_RUNS);
        if (job->rows[run] < 0) {
            if (job->rows[run] != SKIP) memset(out, 0, run_bytes);
            continue;
        }
        const Source *source = job->sources[run];
        size_t row = (size_t)job->rows[run], count = job->count;
        while (!order && next < job->runs && (size_t)job->rows[next] == row + count && job->sources[next] == source)
            count += job->count, next++;
        if (source->layout == KEYFRAME_CHUNKS) {
            prefetch_key_run(job, run_at(job, order, next + (next - turn)), false);
            prefetch_key_run(job, run_at(job, order, next), true);
        }
        if (row > source->rows || count > source->rows - row) status = BAD_ROW;
        else if (source->layout == FLAT) status = read_flat(job, source, row, count, out);
        else if (source->layout == BITS) status = read_bits(job, source, row, count, out);
        else status = read_chunks(job, cache, source, row, count, out);
        if (status) job->failed_run = run;
    }
    free(order);
    for (size_t i = 0; i < MAX_CACHED; i++) free(cache[i].scratch);
    finish_streaming();
    return status;
}
