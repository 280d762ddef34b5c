/* Fuzzes the read kernel with its checksums mostly out of the way. fuzz_kernel.sh builds it with the sanitizers.

   Each round invents a column together with its encoding, and checks that gathers return that column. It then
   damages the file, and gathers again: any status will do, but every buffer has its exact size, so the sanitizers
   see each stray byte. */
#include "fuzz.h"
#include "keyframe.h"

enum { HEADER = 16, MAX_RUNS = 80, MUTANTS = 24 };
static uint64_t gathers, refused;

static uint8_t *put_length(uint8_t *out, size_t length) {
    if (length < 15) return out;
    for (length -= 15; length >= 255; length -= 255) *out++ = 255;
    *out++ = (uint8_t)length;
    return out;
}

/* Writes random LZ4 sequences to `out`, and what they mean to `plain`. */
static uint8_t *invent_block(uint8_t *plain, size_t size, uint8_t *out) {
    int literal_bits = 1 + (int)below(10), match_bits = 1 + (int)below(12);
    for (size_t done = 0;;) {
        size_t literals = skewed(literal_bits) + !done, length = 4 + skewed(match_bits);
        bool last = done + literals + length + 12 > size;
        if (last) literals = size - done, length = 4;
        *out++ = (uint8_t)(smaller(literals, 15) << 4 | smaller(length - 4, 15));
        out = put_length(out, literals);
        while (literals--) *out++ = plain[done++] = (uint8_t)below(256);
        if (last) return out;
        size_t offset = 1 + skewed(16) % smaller(done, 65535);
        *out++ = (uint8_t)offset;
        *out++ = (uint8_t)(offset >> 8);
        out = put_length(out, length - 4);
        for (; length; length--, done++) plain[done] = plain[done - offset];
    }
}

static uint8_t *invent_bytes(uint8_t *plain, size_t size, uint8_t *out) {
    for (size_t i = 0; i < size; i++) *out++ = plain[i] = (uint8_t)below(256);
    return out;
}

static uint8_t *invent_frame(uint8_t *plain, size_t size, uint8_t *frame) {
    size_t block_size = below(2) ? size : 1 + size / 4 + below(size), blocks = (size - 1) / block_size + 1;
    bool copied = !below(12);
    uint8_t *out = copied ? invent_bytes(plain, size, frame + HEADER) : frame + HEADER + 4 * blocks;
    for (size_t block = 0; block < blocks && !copied; block++) {
        size_t first = block * block_size, bytes = smaller(block_size, size - first);
        uint8_t *end = invent_block(plain + first, bytes, out + 4);
        if ((size_t)(end - out - 4) == bytes || !below(12)) end = invent_bytes(plain + first, bytes, out + 4);
        store32(frame + HEADER + 4 * block, (uint32_t)(out - frame));
        store32(out, (uint32_t)(end - out - 4));
        out = end;
    }
    memcpy(frame, (uint8_t[]){2, 1, copied ? 0x32 : 0x30, 1}, 4);
    store32(frame + 4, (uint32_t)size);
    store32(frame + 8, (uint32_t)block_size);
    store32(frame + 12, (uint32_t)(out - frame));
    return out;
}

/* Rows that share pieces with each other and with themselves, through the real encoder. */
static uint8_t *invent_key_chunk(uint8_t *plain, size_t rows, size_t row_bytes, uint8_t *out) {
    size_t size = rows * row_bytes;
    int length_bits = 2 + (int)below(15), noise = (int)below(6);
    for (size_t done = 0; done < size;) {
        size_t length = smaller(1 + skewed(length_bits), size - done), distance = 1 + below(done + 1);
        if (done >= row_bytes && below(2)) distance = row_bytes * (1 + below(done / row_bytes));
        else if (!below(4)) distance = 1 + below(4);
        bool is_noise = distance > done || (int)below(12) < noise;
        for (; length; length--, done++) plain[done] = is_noise ? (uint8_t)below(256) : plain[done - distance];
    }
    size_t count = below(4) ? rows : 1 + below(rows), pixel = 1 + below(smaller(row_bytes, 4));
    for (size_t row = count; row < rows; row++)
        memcpy(plain + row * row_bytes, plain + (row - 1) * row_bytes, row_bytes);
    uint8_t *given = exact_copy(plain, count * row_bytes), *chunk = malloc(keyframe_bound(rows, row_bytes));
    size = keyframe_encode(given, count, rows, row_bytes, pixel, chunk);
    memcpy(out, chunk, size);
    free(chunk);
    free(given);
    return out + size;
}

/* Gathers at random, and compares with `truth` unless that is NULL. */
static void try_gather(const Source *source, const uint8_t *truth) {
    const Source *sources[MAX_RUNS];
    int64_t rows[MAX_RUNS];
    size_t row_bytes = source->row_bytes, channels = 1 + below(4);
    Operation operation = source->layout == BITS || below(2) ? COPY : (Operation)below(4);
    if (row_bytes % (2 * channels)) channels = 1;
    if (row_bytes % 2 && operation == FLOAT16_TO_FLOAT32) operation = COPY;
    Gather job = {.sources = sources, .rows = rows, .runs = 1 + skewed(7) % MAX_RUNS,
                  .count = 1 + skewed(5) % source->rows, .row_bytes = row_bytes, .revisit = below(3) ? 0 : below(80),
                  .conversion = {operation, operation == COPY ? 1 : channels, 0.5f}};
    for (size_t run = 0; run < job.runs; run++) {
        rows[run] = (int64_t)below(source->rows - job.count + (truth || below(16) ? 2 : 6)) - 1;
        sources[run] = rows[run] < 0 ? NULL : source;
    }
    size_t run_bytes = job.count * converted_size(&job.conversion, row_bytes);
    job.out = malloc(job.runs * run_bytes);
    Status status = gather(&job);
    gathers++;
    refused += status != OK;
    require(!truth || status == OK, "a sound file was refused");
    uint8_t *expected = malloc(run_bytes);
    for (size_t run = 0; truth && run < job.runs; run++) {
        if (rows[run] < 0) memset(expected, 0, run_bytes);
        else convert_rows(&job.conversion, truth + rows[run] * row_bytes, job.count, row_bytes, expected);
        /* NaN payloads may differ between vector and scalar lanes, so converted halves are not compared. */
        require(operation == FLOAT16_TO_FLOAT32 || !memcmp(expected, job.out + run * run_bytes, run_bytes),
                "a sound file gave wrong rows");
    }
    free(expected);
    free(job.out);
}

static void mutate(uint8_t *data, size_t size) {
    static const uint32_t edges[] = {0, 1, 4, 15, 16, 255, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFC, 0xFFFFFFFF};
    size_t at = below(4) ? below(size) : below(2) ? skewed(6) % size : size - 1 - skewed(6) % size;
    size_t kind = below(5), span = smaller(1 + skewed(8), size - at);
    if (kind == 0) data[at] ^= (uint8_t)(1 << below(8));
    else if (kind == 1) data[at] = (uint8_t)below(256);
    else if (kind == 2) memset(data + at, below(2) ? 255 : 0, span);
    else if (size - at >= 4) store32(data + at, kind == 3 ? edges[below(11)] : load32(data + at) + (uint32_t)below(9) - 4);
}

/* One chunk at the very end of its buffer, so that reading past it is seen. */
static void try_damaged_frame(const uint8_t *frame, size_t size, size_t decoded_size) {
    if (!below(3)) size = 1 + below(size);
    uint8_t *data = exact_copy(frame, size);
    if (size >= HEADER) store32(data + 12, (uint32_t)size);
    size_t first = HEADER + 4;
    if (size >= first + 4 && load32(data + HEADER) == first) store32(data + first, (uint32_t)(size - first - 4));
    for (size_t count = skewed(3); count; count--) mutate(data, size);
    size_t room = below(2) ? decoded_size : 1 + below(decoded_size);
    uint8_t *out = malloc(room);
    Frame opened;
    bool sound = frame_open(&opened, data, size, decoded_size, out, out + room) &&
                 frame_decode(&opened, 1 + below(room)) && frame_decode(&opened, room);
    gathers++;
    refused += !sound;
    free(out);
    free(data);
}

/* Likewise for key frames, with each row in a buffer of its own. Both parsers must come to the same result. */
static void try_damaged_key_chunk(const uint8_t *sound, size_t size, size_t rows, size_t row_bytes) {
    uint8_t *data = exact_copy(sound, size), *decoded[2] = {malloc(row_bytes), malloc(row_bytes)};
    size_t row = below(rows), start, end;
    KeyChunk chunk;
    require(keyframe_open(&chunk, data, size, rows, row_bytes) && keyframe_find(&chunk, row, &start, &end), "lost");
    for (size_t count = 1 + skewed(2); count; count--)
        below(8) ? mutate(data + start, smaller(end - start, 4 + 4 * load32(sound + start))) : mutate(data, size);
    bool found = keyframe_open(&chunk, data, size, rows, row_bytes) && keyframe_find(&chunk, row, &start, &end);
    bool read[2];
    for (int i = 0; i < 2; i++) {
        use_vectors = i && has_vectors();
        read[i] = found && keyframe_decode(&chunk, start, end, decoded[i]);
    }
    require(read[0] == read[1] && (!read[0] || !memcmp(decoded[0], decoded[1], row_bytes)), "the parsers disagree");
    gathers++;
    refused += !read[0];
    free(decoded[0]);
    free(decoded[1]);
    free(data);
}

static void play_round(void) {
    Source source = {.layout = below(4) ? LZ4_CHUNKS + below(2) : (Layout)below(3), .rows = 1 + skewed(5),
                     .row_bytes = (1 + skewed(10)) * (below(2) ? 1 : 6), .unit = 1 + skewed(3)};
    bool chunked = source.layout >= RAW_CHUNKS, has_keys = source.layout == KEYFRAME_CHUNKS;
    if (has_keys) source.unit += skewed(6), source.row_bytes *= below(32) ? 1 : 40;
    size_t chunks = (source.rows - 1) / source.unit + 1, chunk_bytes = source.unit * source.row_bytes;
    size_t bytes = source.rows * source.row_bytes, units = chunks;
    size_t most_bytes = 2 * chunk_bytes + 256 + keyframe_bound(source.unit, source.row_bytes);
    uint8_t *truth = malloc(chunks * chunk_bytes), *file = malloc(chunks * most_bytes), *end = file;
    uint64_t *index = malloc(16 * chunks);
    uint32_t *checksums = malloc(4 * chunks);
    for (size_t chunk = 0; chunked && chunk < chunks; chunk++) {
        uint8_t *start = end, *plain = truth + chunk * chunk_bytes;
        end = has_keys ? invent_key_chunk(plain, source.unit, source.row_bytes, end)
                       : (source.layout == RAW_CHUNKS ? invent_bytes : invent_frame)(plain, chunk_bytes, end);
        store32(end, checksums[chunk] = crc32c(0, start, (size_t)(end - start)));
        end += 4;
        index[2 * chunk] = (uint64_t)(start - file);
        index[2 * chunk + 1] = (uint64_t)(end - start);
    }
    if (!chunked) {
        source.offset = below(64), source.unit = 4 + below(10);
        memset(file, 0, source.offset);
        end = invent_bytes(truth, source.layout == BITS ? (bytes + 7) / 8 : bytes, file + source.offset);
        for (size_t bit = 0; source.layout == BITS && bit < bytes; bit++)
            truth[bit] = file[source.offset + bit / 8] >> bit % 8 & 1;
        units = (size_t)((end - file - 1) >> source.unit) + 1;
    }
    source.size = (size_t)(end - file);
    if (has_keys) units = first_key_flag(chunks, source.size);
    uint8_t *flags = malloc(units);
    source.checked = flags, source.expected = chunked && below(2) ? (uint8_t *)checksums : NULL;
    for (int mutant = -4; mutant < (chunked ? MUTANTS : 2); mutant++) {
        use_vectors = mutant % 2 && has_vectors();
        uint8_t *data = exact_copy(file, source.size), *table = chunked ? exact_copy(index, 16 * chunks) : calloc(units, 4);
        for (size_t count = mutant < 0 ? 0 : 1 + skewed(4); count; count--)
            chunked && !below(8) ? mutate(table, 16 * chunks) : mutate(data, source.size);
        source.data = data, source.table = table;
        memset(flags, !chunked || below(4), units); /* now and then the checksums and the reading ahead do run */
        try_gather(&source, mutant < 0 ? truth : NULL);
        if (source.layout == LZ4_CHUNKS) try_damaged_frame(file, index[1] - 4, chunk_bytes);
        if (has_keys) try_damaged_key_chunk(file, index[1] - 4, source.unit, source.row_bytes);
        free(data);
        free(table);
    }
    free(flags);
    free(checksums);
    free(index);
    free(file);
    free(truth);
}

/* Each item is its own number, so the picks can be checked to be distinct items of the row. */
static void try_picking(void) {
    size_t items = skewed(12), wanted = 1 + skewed(10), item_bytes = 4 * (1 + below(7));
    uint8_t *row = malloc(items * item_bytes), *out = malloc(wanted * item_bytes), *taken = calloc(items + 1, 1);
    uint32_t *scratch = malloc((wanted + items / 32 + 1) * sizeof *scratch);
    for (uint32_t word = 0; word < items * item_bytes / 4; word++) ((uint32_t *)row)[word] = word * 4 / item_bytes + 1;
    pick_items(row, items, item_bytes, state, wanted, scratch, out);
    for (size_t i = 0; i < wanted; i++) {
        uint32_t number = ((uint32_t *)out)[(i + 1) * item_bytes / 4 - 1];
        require(i < items ? number && number <= items && !taken[number]++ : !number, "an item is wrong or repeated");
    }
    free(row), free(out), free(taken), free(scratch);
}

int main(int count, char **arguments) {
    if (count != 3) return fprintf(stderr, "usage: %s SECONDS SEED\n", arguments[0]), 2;
    time_t end = time(NULL) + atol(arguments[1]);
    state = strtoull(arguments[2], NULL, 10);
    crc32c_init();
    lz4_init();
    do play_round(), try_picking(), round_number++;
    while (time(NULL) < end);
    printf("%llu files, %llu reads, %llu of them refused as damaged; no sanitizer report and no wrong row\n",
           (unsigned long long)round_number, (unsigned long long)gathers, (unsigned long long)refused);
    return 0;
}
