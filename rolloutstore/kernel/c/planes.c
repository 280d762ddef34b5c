/* From a decoder's planes to those of RGB, and from planes to the batch. */
#include "render.h"

INLINE int16_t high_product(int16_t a, int16_t b) { return (int16_t)(a * b >> 16); }

/* The arithmetic is FFmpeg's on x86. Two pixels side by side share their U and V. */
static void yuv_row_portable(Matrix matrix, const uint8_t *y, const uint8_t *u, const uint8_t *v, size_t width,
                             uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue) {
    for (size_t pair = 0; pair < width / 2; pair++) {
        int16_t cb = (int16_t)(8 * (u[pair] - 128)), cr = (int16_t)(8 * (v[pair] - 128));
        int16_t more_red = high_product(cr, matrix.red_from_v), more_blue = high_product(cb, matrix.blue_from_u);
        int16_t more_green = (int16_t)(high_product(cb, matrix.green_from_u) + high_product(cr, matrix.green_from_v));
        for (size_t x = 0; x < 2; x++) {
            int16_t grey = high_product((int16_t)(8 * y[2 * pair + x] - matrix.black), matrix.luma);
            red[2 * pair + x] = (uint8_t)up_to((int16_t)(grey + more_red), 255);
            green[2 * pair + x] = (uint8_t)up_to((int16_t)(grey + more_green), 255);
            blue[2 * pair + x] = (uint8_t)up_to((int16_t)(grey + more_blue), 255);
        }
    }
}

#ifdef HAVE_AVX2
VECTORS INLINE __m256i centred_chroma(const uint8_t *at) {
    __m256i words = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)at));
    return _mm256_slli_epi16(_mm256_sub_epi16(words, _mm256_set1_epi16(128)), 3);
}

VECTORS INLINE __m256i times(__m256i words, int16_t factor) {
    return _mm256_mulhi_epi16(words, _mm256_set1_epi16(factor));
}

/* 32 pixels at a time, of which the last may overlap those before. Even and odd pixels have a vector each. */
VECTORS static void yuv_row_vector(Matrix matrix, const uint8_t *y, const uint8_t *u, const uint8_t *v, size_t width,
                                   uint8_t *out, size_t plane) {
    __m256i black = _mm256_set1_epi16(matrix.black);
    __m256i in_order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    for (size_t next = 0; next < width; next += 32) {
        size_t x = smaller(next, width - 32);
        __m256i cb = centred_chroma(u + x / 2), cr = centred_chroma(v + x / 2);
        __m256i more[3] = {times(cr, matrix.red_from_v),
                           _mm256_add_epi16(times(cb, matrix.green_from_u), times(cr, matrix.green_from_v)),
                           times(cb, matrix.blue_from_u)};
        __m256i luma = _mm256_loadu_si256((const __m256i *)(y + x));
        __m256i even = _mm256_maddubs_epi16(luma, _mm256_set1_epi16(8));
        __m256i odd = _mm256_maddubs_epi16(luma, _mm256_set1_epi16(8 << 8));
        even = times(_mm256_sub_epi16(even, black), matrix.luma);
        odd = times(_mm256_sub_epi16(odd, black), matrix.luma);
        for (size_t c = 0; c < 3; c++) {
            __m256i bytes = _mm256_packus_epi16(_mm256_add_epi16(even, more[c]), _mm256_add_epi16(odd, more[c]));
            _mm256_storeu_si256((__m256i *)(out + c * plane + x), _mm256_shuffle_epi8(bytes, in_order));
        }
    }
}
#endif

void yuv_to_rgb(const Yuv *yuv, size_t first_row, size_t rows, uint8_t *out, size_t plane) {
    size_t width = yuv->width, pixels = yuv->height * width;
    for (size_t row = first_row; row < first_row + rows; row++, out += width) {
        const uint8_t *y = yuv->data + row * width;
        const uint8_t *u = yuv->data + pixels + row / 2 * (width / 2), *v = u + pixels / 4;
#ifdef HAVE_AVX2
        if (use_vectors && width >= 32) {
            yuv_row_vector(yuv->matrix, y, u, v, width, out, plane);
            continue;
        }
#endif
        yuv_row_portable(yuv->matrix, y, u, v, width, out, out + plane, out + 2 * plane);
    }
}

#ifdef HAVE_AVX2
/* Each half of a vector makes 48 bytes of 16 pixels. Returns how many pixels it did. */
VECTORS static size_t interleave_vector(const uint8_t *in, size_t plane, size_t pixels, uint8_t *out) {
    /* Byte i of the three results belongs to each channel once. So one shuffle puts all of a channel in place. */
    __m256i orders[3] = {
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10, 5)),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10)),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(10, 5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15))};
    __m256i second = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0));
    __m256i third = _mm256_slli_si256(second, 1);
    size_t p = 0;
    for (; p + 32 <= pixels; p += 32, out += 96) {
        __m256i placed[3], mixed[3];
        for (size_t c = 0; c < 3; c++)
            placed[c] = _mm256_shuffle_epi8(_mm256_loadu_si256((const __m256i *)(in + c * plane + p)), orders[c]);
        for (int i = 0; i < 3; i++)
            mixed[i] = _mm256_blendv_epi8(_mm256_blendv_epi8(placed[i], placed[(i + 1) % 3], second),
                                          placed[(i + 2) % 3], third);
        _mm256_storeu_si256((__m256i *)out, _mm256_permute2x128_si256(mixed[0], mixed[1], 0x20));
        _mm256_storeu_si256((__m256i *)out + 1, _mm256_permute2x128_si256(mixed[2], mixed[0], 0x30));
        _mm256_storeu_si256((__m256i *)out + 2, _mm256_permute2x128_si256(mixed[1], mixed[2], 0x31));
    }
    return p;
}
#else
#define interleave_vector(in, plane, pixels, out) 0
#endif

INLINE void interleave_from(const uint8_t *restrict in, size_t plane, size_t channels, size_t first, size_t pixels,
                            uint8_t *restrict out) {
    for (size_t p = first; p < pixels; p++)
        for (size_t c = 0; c < channels; c++) out[p * channels + c] = in[c * plane + p];
}

void serve_planes(const Conversion *conversion, const uint8_t *in, size_t plane, size_t channels, size_t pixels,
                  bool is_planar, size_t first, size_t row_pixels, uint8_t *row) {
    Conversion cast = {conversion->operation, 1, conversion->scale, conversion->streams, NULL};
    if (cast.operation == UINT8_TO_UINT8) cast.operation = COPY;
    for (size_t c = 0; is_planar && c < channels; c++)
        convert_rows(&cast, in + c * plane, 1, pixels, row + converted_size(&cast, c * row_pixels + first));
    uint8_t mixed[3 * MAX_CHANNELS];
    for (size_t start = 0, step = sizeof mixed / channels; !is_planar && start < pixels; start += step) {
        size_t count = smaller(step, pixels - start);
        size_t done = channels == 3 && use_vectors ? interleave_vector(in + start, plane, count, mixed) : 0;
        if (channels == 3) interleave_from(in + start, plane, 3, done, count, mixed);
        else interleave_from(in + start, plane, channels, done, count, mixed);
        convert_rows(&cast, mixed, 1, count * channels, row + converted_size(&cast, (first + start) * channels));
    }
}
