/* Pillow's bilinear filter, with its weights and its rounding.

   Blending whole lines is what vectors are good at. So to filter across, render.c transposes a band of rows, blends
   its lines, and transposes them back. */
#include <math.h>

#include "render.h"

enum { WEIGHT_BITS = 22, HALF_BITS = 11 };

size_t most_taps(size_t inputs, size_t outputs) { return 2 * (inputs / outputs + 2); }

static double triangle(int64_t input, double centre, double narrowing) {
    double distance = fabs(((double)input - centre + 0.5) * narrowing);
    return distance < 1 ? 1 - distance : 0;
}

INLINE int64_t within(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value > most ? most : value;
}

/* Where the span from `from` leaves the inputs, the one at the edge is repeated. */
void make_filter(Filter *filter, size_t inputs, double from, double length) {
    double scale = length / (double)filter->outputs, reach = scale < 1 ? 1 : scale, narrowing = 1 / reach;
    int64_t last = (int64_t)inputs - 1, least = from < 0 ? round_down(from) : 0;
    int64_t end = from + length > (double)inputs ? -round_down(-from - length) : last + 1;
    size_t taps = filter->taps = 2 * (size_t)-round_down(-reach);
    memset(filter->high, 0, filter->outputs * taps * sizeof *filter->high);
    memset(filter->low, 0, filter->outputs * taps * sizeof *filter->low);
    for (size_t output = 0; output < filter->outputs; output++) {
        double centre = from + ((double)output + 0.5) * scale, total = 0;
        int64_t start = within(round_down(centre - reach + 0.5), least, end - 1);
        int64_t stop = within(round_down(centre + reach + 0.5), start + 1, within(start + (int64_t)taps, least, end));
        int64_t first = within(start, 0, last);
        for (int64_t input = start; input < stop; input++) total += triangle(input, centre, narrowing);
        for (int64_t input = start; input < stop; input++) {
            size_t tap = output * taps + (size_t)(within(input, 0, last) - first);
            int32_t weight = (int32_t)(0.5 + triangle(input, centre, narrowing) / total * (1 << WEIGHT_BITS));
            weight += filter->high[tap] << HALF_BITS | filter->low[tap];
            filter->high[tap] = (int16_t)(weight >> HALF_BITS);
            filter->low[tap] = (int16_t)(weight & ((1 << HALF_BITS) - 1));
        }
        if (!output) filter->start = (size_t)first;
        filter->stop = (size_t)within(stop - 1, 0, last) + 1;
        filter->firsts[output] = (int32_t)((size_t)first - filter->start);
    }
}

INLINE void blend_portable(const uint8_t *in, size_t stride, const int16_t *high, const int16_t *low, size_t taps,
                           size_t width, uint8_t *out) {
    int32_t sums[BAND];
    for (size_t x = 0; x < width; x++) sums[x] = 1 << (WEIGHT_BITS - 1);
    for (size_t tap = 0; tap < taps; tap++, in += stride)
        for (size_t x = 0; x < width; x++) sums[x] += (in[x] * high[tap] << HALF_BITS) + in[x] * low[tap];
    for (size_t x = 0; x < width; x++) out[x] = (uint8_t)(sums[x] >> WEIGHT_BITS > 255 ? 255 : sums[x] >> WEIGHT_BITS);
}

#ifdef HAVE_AVX2
VECTORS INLINE void blend_vector(const uint8_t *in, size_t stride, const int16_t *high, const int16_t *low, size_t taps,
                                 uint8_t *out) {
    __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (WEIGHT_BITS - HALF_BITS - 1));
    __m256i highs[4] = {half, half, half, half}, lows[4] = {zero, zero, zero, zero};
    for (size_t tap = 0; tap < taps; tap += 2, in += 2 * stride) {
        __m256i one = _mm256_loadu_si256((const __m256i *)in);
        __m256i next = _mm256_loadu_si256((const __m256i *)(in + stride));
        __m256i pairs[2] = {_mm256_unpacklo_epi8(one, next), _mm256_unpackhi_epi8(one, next)};
        __m256i high_pair = _mm256_set1_epi32((int32_t)load32((const uint8_t *)(high + tap)));
        __m256i low_pair = _mm256_set1_epi32((int32_t)load32((const uint8_t *)(low + tap)));
        for (int i = 0; i < 4; i++) {
            __m256i words = i % 2 ? _mm256_unpackhi_epi8(pairs[i / 2], zero) : _mm256_unpacklo_epi8(pairs[i / 2], zero);
            highs[i] = _mm256_add_epi32(highs[i], _mm256_madd_epi16(words, high_pair));
            lows[i] = _mm256_add_epi32(lows[i], _mm256_madd_epi16(words, low_pair));
        }
    }
    for (int i = 0; i < 4; i++)
        highs[i] = _mm256_srli_epi32(_mm256_add_epi32(highs[i], _mm256_srli_epi32(lows[i], HALF_BITS)), HALF_BITS);
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(highs[0], highs[1]), _mm256_packs_epi32(highs[2], highs[3]));
    _mm256_storeu_si256((__m256i *)out, bytes);
}

VECTORS INLINE void blend_lines(const Filter *filter, size_t taps, const uint8_t *in, size_t in_stride, size_t width,
                                uint8_t *restrict out, size_t out_stride) {
    const int16_t *high = filter->high, *low = filter->low;
    const int32_t *first = filter->firsts, *end = first + filter->outputs;
    for (; first < end; first++, high += taps, low += taps, out += out_stride) {
        const uint8_t *line = in + (size_t)*first * in_stride;
        for (size_t x = 0; x + BAND < width; x += BAND) blend_vector(line + x, in_stride, high, low, taps, out + x);
        blend_vector(line + width - BAND, in_stride, high, low, taps, out + width - BAND);
    }
}

/* Constant counts unroll the loop over the taps. */
VECTORS static void apply_vector(const Filter *filter, const uint8_t *in, size_t in_stride, size_t width, uint8_t *out,
                                 size_t out_stride) {
    if (filter->taps == 2) blend_lines(filter, 2, in, in_stride, width, out, out_stride);
    else if (filter->taps == 4) blend_lines(filter, 4, in, in_stride, width, out, out_stride);
    else if (filter->taps == 6) blend_lines(filter, 6, in, in_stride, width, out, out_stride);
    else blend_lines(filter, filter->taps, in, in_stride, width, out, out_stride);
}

/* 32 rows of 16 bytes. Each half of a vector turns a square of its own, in four rounds of interleaving. */
VECTORS INLINE void transpose_block(const uint8_t *in, size_t in_stride, uint8_t *out, size_t out_stride) {
    __m256i lines[16], mixed[16];
    for (size_t i = 0; i < 16; i++) {
        __m256i upper = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(in + i * in_stride)));
        lines[i] = _mm256_inserti128_si256(upper, _mm_loadu_si128((const __m128i *)(in + (i + 16) * in_stride)), 1);
    }
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 8; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi8(lines[i], lines[i + 8]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi8(lines[i], lines[i + 8]);
        }
        for (int i = 0; i < 16; i++) lines[i] = mixed[i];
    }
    for (size_t i = 0; i < 16; i++) _mm256_storeu_si256((__m256i *)(out + i * out_stride), lines[i]);
}

/* The last block in each direction overlaps the one before. */
VECTORS static void transpose_vector(const uint8_t *in, size_t in_stride, size_t rows, size_t columns, uint8_t *out,
                                     size_t out_stride) {
    for (size_t next_row = 0; next_row < rows; next_row += 32)
        for (size_t next_column = 0; next_column < columns; next_column += 16) {
            size_t row = smaller(next_row, rows - 32), column = smaller(next_column, columns - 16);
            transpose_block(in + row * in_stride + column, in_stride, out + column * out_stride + row, out_stride);
        }
}
#endif

void apply_filter(const Filter *filter, const uint8_t *in, size_t in_stride, size_t width, uint8_t *out,
                  size_t out_stride) {
#ifdef HAVE_AVX2
    if (use_vectors && width >= BAND) {
        apply_vector(filter, in, in_stride, width, out, out_stride);
        return;
    }
#endif
    for (size_t output = 0, taps = filter->taps; output < filter->outputs; output++, out += out_stride) {
        const uint8_t *line = in + (size_t)filter->firsts[output] * in_stride;
        const int16_t *high = filter->high + output * taps, *low = filter->low + output * taps;
        size_t x = 0;
        for (; x + BAND <= width; x += BAND) blend_portable(line + x, in_stride, high, low, taps, BAND, out + x);
        blend_portable(line + x, in_stride, high, low, taps, width - x, out + x);
    }
}

/* Eight rows of eight bytes, by exchanging bytes, then pairs of them, then fours. */
INLINE void transpose_words(const uint8_t *in, size_t in_stride, uint8_t *out, size_t out_stride) {
    static const uint64_t kept[] = {0x00FF00FF00FF00FFu, 0x0000FFFF0000FFFFu, 0x00000000FFFFFFFFu};
    uint64_t words[8];
    for (size_t i = 0; i < 8; i++) words[i] = load64(in + i * in_stride);
    for (int round = 0; round < 3; round++)
        for (int i = 0, step = 1 << round; i < 8; i++) {
            if (i & step) continue;
            uint64_t difference = (words[i] >> 8 * step ^ words[i + step]) & kept[round];
            words[i] ^= difference << 8 * step;
            words[i + step] ^= difference;
        }
    for (size_t i = 0; i < 8; i++) store64(out + i * out_stride, words[i]);
}

void transpose(const uint8_t *in, size_t in_stride, size_t rows, size_t columns, uint8_t *out, size_t out_stride) {
#ifdef HAVE_AVX2
    if (use_vectors && rows >= 32 && columns >= 16) {
        transpose_vector(in, in_stride, rows, columns, out, out_stride);
        return;
    }
#endif
    size_t side = rows >= 8 && columns >= 8 ? 8 : 1;
    for (size_t next_row = 0; next_row < rows; next_row += side)
        for (size_t next_column = 0; next_column < columns; next_column += side) {
            size_t row = smaller(next_row, rows - side), column = smaller(next_column, columns - side);
            const uint8_t *block = in + row * in_stride + column;
            if (side == 1) out[column * out_stride + row] = *block;
            else transpose_words(block, in_stride, out + column * out_stride + row, out_stride);
        }
}
