/* Casts, scales and transposes rows while they are still in cache. */
#include "kernel.h"

size_t converted_size(const Conversion *conversion, size_t row_bytes) {
    Operation operation = conversion->operation;
    if (conversion->renderer) row_bytes = rendered_size(plan_of(conversion->renderer));
    return row_bytes * (operation == UINT8_TO_FLOAT32 ? 4 : operation == FLOAT16_TO_FLOAT32 ? 2 : 1);
}

static float half_to_float(const uint8_t *at) {
    uint32_t half = at[0] | (uint32_t)at[1] << 8, bits = (half & 0x7FFF) << 13;
    float value;
    if ((half & 0x7C00) == 0x7C00) {
        bits |= 0x7F800000;
    } else if (half & 0x7C00) {
        bits += (127 - 15) << 23;
    } else {
        value = (float)(half & 0x3FF) * 0x1p-24f;
        memcpy(&bits, &value, 4);
    }
    bits |= (half & 0x8000) << 16;
    memcpy(&value, &bits, 4);
    return value;
}

/* Converts pixels [first, pixels) of one row. */
INLINE void convert_from(const Conversion *conversion, const uint8_t *restrict in, size_t first, size_t pixels,
                         size_t channels, uint8_t *restrict out) {
    float *floats = (float *)out, scale = conversion->scale;
    for (size_t c = 0; c < channels; c++) {
        if (conversion->operation == UINT8_TO_UINT8)
            for (size_t p = first; p < pixels; p++) out[c * pixels + p] = in[p * channels + c];
        else if (conversion->operation == UINT8_TO_FLOAT32)
            for (size_t p = first; p < pixels; p++) floats[c * pixels + p] = in[p * channels + c] * scale;
        else
            for (size_t p = first; p < pixels; p++)
                floats[c * pixels + p] = half_to_float(in + 2 * (p * channels + c)) * scale;
    }
}

#if defined(HAVE_AVX2)
VECTORS static inline void store_as_floats(float *out, __m256i integers, __m256 scale, bool streams) {
    __m256 floats = _mm256_mul_ps(_mm256_cvtepi32_ps(integers), scale);
    if (streams) _mm256_stream_ps(out, floats);
    else _mm256_storeu_ps(out, floats);
}

/* One channel of 8 RGB pixels, as integers. The upper half reads from byte 8, so that nothing is read past them. */
VECTORS static inline __m256i widen_channel(const uint8_t *in, int channel) {
    __m256i bytes = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)in));
    bytes = _mm256_inserti128_si256(bytes, _mm_loadu_si128((const __m128i *)(in + 8)), 1);
    __m256i wanted = _mm256_setr_epi32(0, 3, 6, 9, 4, 7, 10, 13); /* a negative index picks zero */
    return _mm256_shuffle_epi8(bytes, _mm256_add_epi32(wanted, _mm256_set1_epi32(~0xFF + channel)));
}

/* Whole cache lines are streamed, and the ends are copied. */
VECTORS static void stream_bytes(uint8_t *out, const uint8_t *in, size_t size) {
    size_t at = smaller((0 - (uintptr_t)out) % 64, size);
    memcpy(out, in, at);
    for (; size - at >= 64; at += 64)
        for (int i = 0; i < 2; i++)
            _mm256_stream_si256((__m256i *)(out + at) + i, _mm256_loadu_si256((const __m256i *)(in + at) + i));
    memcpy(out + at, in + at, size - at);
}

/* The three channels of 32 RGB pixels. In each 48 bytes, byte i of the three sixteens belongs to each channel once. */
VECTORS INLINE void split_channels(const uint8_t *in, __m256i channels[3]) {
    __m256i orders[3] = {
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 3, 6, 9, 12, 15, 2, 5, 8, 11, 14, 1, 4, 7, 10, 13)),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(1, 4, 7, 10, 13, 0, 3, 6, 9, 12, 15, 2, 5, 8, 11, 14)),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(2, 5, 8, 11, 14, 1, 4, 7, 10, 13, 0, 3, 6, 9, 12, 15))};
    __m256i second = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0));
    __m256i third = _mm256_slli_si256(second, 1), parts[3];
    for (int i = 0; i < 3; i++) {
        __m256i lower = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)in + i));
        parts[i] = _mm256_inserti128_si256(lower, _mm_loadu_si128((const __m128i *)in + 3 + i), 1);
    }
    for (int c = 0; c < 3; c++) {
        __m256i bytes = _mm256_blendv_epi8(parts[c], parts[(c + 2) % 3], second);
        channels[c] = _mm256_shuffle_epi8(_mm256_blendv_epi8(bytes, parts[(c + 1) % 3], third), orders[c]);
    }
}

/* Converts the leading pixels of the usual kinds of row, and returns how many. */
VECTORS static size_t convert_vector(const Conversion *conversion, const uint8_t *in, size_t pixels, uint8_t *out) {
    __m256 scale = _mm256_set1_ps(conversion->scale);
    float *floats = (float *)out;
    size_t whole = pixels - pixels % 16;
    bool streams = conversion->streams && (conversion->channels == 1 ? (uintptr_t)out % 32 == 0
                                                                     : (uintptr_t)out % 64 == 0 && pixels % 16 == 0);
    if (conversion->operation == FLOAT16_TO_FLOAT32) {
        if (conversion->channels != 1) return 0;
        for (size_t p = 0; p < whole; p += 8) {
            __m256 widened = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in + 2 * p)));
            _mm256_storeu_ps(floats + p, _mm256_mul_ps(widened, scale));
        }
    } else if (conversion->channels == 3 && conversion->operation == UINT8_TO_FLOAT32) {
        for (size_t p = 0; p < whole; p += 16) /* a whole cache line of each channel in turn */
            for (int c = 0; c < 3; c++) {
                store_as_floats(floats + c * pixels + p, widen_channel(in + 3 * p, c), scale, streams);
                store_as_floats(floats + c * pixels + p + 8, widen_channel(in + 3 * p + 24, c), scale, streams);
            }
    } else if (conversion->channels == 3) {
        whole = pixels - pixels % 64, streams &= pixels % 64 == 0;
        for (size_t p = 0; p < whole; p += 64) {
            __m256i halves[2][3];
            for (int i = 0; i < 2; i++) split_channels(in + 3 * p + 96 * i, halves[i]);
            for (int c = 0; c < 3; c++)
                for (int i = 0; i < 2; i++) {
                    if (streams) _mm256_stream_si256((__m256i *)(out + c * pixels + p) + i, halves[i][c]);
                    else _mm256_storeu_si256((__m256i *)(out + c * pixels + p) + i, halves[i][c]);
                }
        }
    } else if (conversion->channels == 1 && conversion->operation == UINT8_TO_FLOAT32) {
        for (size_t p = 0; p < whole; p += 8) {
            __m128i eight = _mm_loadl_epi64((const __m128i *)(in + p));
            store_as_floats(floats + p, _mm256_cvtepu8_epi32(eight), scale, streams);
        }
    } else {
        return 0;
    }
    return whole;
}
#elif defined(HAVE_NEON)
static inline void store_as_floats(float *out, uint8x16_t bytes, float scale) {
    uint16x8_t halves[2] = {vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)};
    for (int i = 0; i < 2; i++, out += 8) {
        vst1q_f32(out, vmulq_n_f32(vcvtq_f32_u32(vmovl_u16(vget_low_u16(halves[i]))), scale));
        vst1q_f32(out + 4, vmulq_n_f32(vcvtq_f32_u32(vmovl_high_u16(halves[i])), scale));
    }
}

static size_t convert_vector(const Conversion *conversion, const uint8_t *in, size_t pixels, uint8_t *out) {
    float *floats = (float *)out, scale = conversion->scale;
    size_t whole = pixels - pixels % 16;
    if (conversion->operation == FLOAT16_TO_FLOAT32) {
        if (conversion->channels != 1) return 0;
        for (size_t p = 0; p < whole; p += 4)
            vst1q_f32(floats + p, vmulq_n_f32(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(in + 2 * p))), scale));
    } else if (conversion->channels == 3) {
        for (size_t p = 0; p < whole; p += 16) {
            uint8x16x3_t channels = vld3q_u8(in + 3 * p);
            for (int c = 0; c < 3; c++) {
                if (conversion->operation == UINT8_TO_UINT8) vst1q_u8(out + c * pixels + p, channels.val[c]);
                else store_as_floats(floats + c * pixels + p, channels.val[c], scale);
            }
        }
    } else if (conversion->channels == 1 && conversion->operation == UINT8_TO_FLOAT32) {
        for (size_t p = 0; p < whole; p += 16) store_as_floats(floats + p, vld1q_u8(in + p), scale);
    } else {
        return 0;
    }
    return whole;
}
#else
#define convert_vector(conversion, in, pixels, out) 0
#endif

#ifndef HAVE_AVX2
#define stream_bytes memcpy
#endif

void finish_streaming(void) {
#ifdef HAVE_AVX2
    _mm_sfence(); /* streamed stores are not otherwise ordered */
#endif
}

void convert_rows(const Conversion *conversion, const uint8_t *in, size_t rows, size_t row_bytes, uint8_t *out) {
    size_t channels = conversion->channels;
    if (conversion->renderer) {
        render_rows(conversion, in, rows, row_bytes, out);
        return;
    }
    if (conversion->operation == COPY) {
        if (conversion->streams) stream_bytes(out, in, rows * row_bytes);
        else memcpy(out, in, rows * row_bytes);
        return;
    }
    if (channels == 1) row_bytes *= rows, rows = 1;
    size_t pixels = row_bytes / channels / (conversion->operation == FLOAT16_TO_FLOAT32 ? 2 : 1);
    for (; rows; rows--, in += row_bytes, out += converted_size(conversion, row_bytes)) {
        size_t done = use_vectors ? convert_vector(conversion, in, pixels, out) : 0;
        /* Constant channel counts let the compiler vectorise for other CPUs. */
        if (channels == 1) convert_from(conversion, in, done, pixels, 1, out);
        else if (channels == 3) convert_from(conversion, in, done, pixels, 3, out);
        else convert_from(conversion, in, done, pixels, channels, out);
    }
}
