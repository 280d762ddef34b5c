/* Brightness, contrast, saturation and hue. It follows torchvision's steps, and clamps after each. */
#include "render.h"

/* Between the steps, a level is 16 and a factor of 1 is 4096. The shares of grey sum to 2 ** 15. */
enum { WHITE = 255 * 16, RED_SHARE = 9798, GREEN_SHARE = 19235, BLUE_SHARE = 3735 };

typedef struct {
    int16_t brightness, contrast, saturation, hue, mean;
} Factors;

INLINE int16_t rounded_product(int16_t a, int16_t b) { return (int16_t)(((a * b >> 14) + 1) >> 1); }

INLINE int16_t brightened(uint8_t level, int16_t factor) {
    return lesser(rounded_product((int16_t)(level << 7), factor), WHITE);
}

INLINE int16_t away_from(int16_t grey, int16_t value, int16_t factor) {
    return up_to((int16_t)(grey + rounded_product((int16_t)(8 * (value - grey)), factor)), WHITE);
}

/* A channel at some distance from its own hue, on a circle whose length is six times the range of the channels. */
INLINE int16_t channel_at(int16_t distance, int16_t most, int16_t range) {
    distance = greater(distance, (int16_t)-distance);
    distance = lesser(distance, (int16_t)(6 * range - distance));
    return (int16_t)(most - up_to((int16_t)(distance - range), range));
}

INLINE void jitter_row(Factors factors, bool turns_hue, uint8_t *restrict red, uint8_t *restrict green,
                       uint8_t *restrict blue, size_t width) {
    for (size_t x = 0; x < width; x++) {
        int16_t r = away_from(factors.mean, brightened(red[x], factors.brightness), factors.contrast);
        int16_t g = away_from(factors.mean, brightened(green[x], factors.brightness), factors.contrast);
        int16_t b = away_from(factors.mean, brightened(blue[x], factors.brightness), factors.contrast);
        int16_t grey = (int16_t)(rounded_product(r, RED_SHARE) + rounded_product(g, GREEN_SHARE));
        grey = (int16_t)(grey + rounded_product(b, BLUE_SHARE));
        r = away_from(grey, r, factors.saturation);
        g = away_from(grey, g, factors.saturation);
        b = away_from(grey, b, factors.saturation);
        if (turns_hue) { /* HSV's hue, times the range, which saves the division */
            int16_t most = greater(r, greater(g, b)), range = (int16_t)(most - lesser(r, lesser(g, b)));
            int16_t near_red = (int16_t)(g - b), near_green = (int16_t)(2 * range + b - r);
            int16_t near_blue = (int16_t)(4 * range + r - g), circle = (int16_t)(6 * range);
            int16_t hue = most == g ? near_green : near_blue;
            hue = (int16_t)((most == r ? near_red : hue) + rounded_product(circle, factors.hue));
            hue = (int16_t)(hue + (circle & -(hue < 0)) - (circle & -(hue >= circle)));
            r = channel_at(hue, most, range);
            g = channel_at((int16_t)(hue - 2 * range), most, range);
            b = channel_at((int16_t)(hue - 4 * range), most, range);
        }
        red[x] = (uint8_t)(r >> 4), green[x] = (uint8_t)(g >> 4), blue[x] = (uint8_t)(b >> 4);
    }
}

#ifdef HAVE_AVX2
/* The same functions, for 16 pixels. */
#define each _mm256_set1_epi16
#define plus _mm256_add_epi16
#define minus _mm256_sub_epi16

VECTORS INLINE __m256i all_up_to(__m256i values, __m256i most) {
    return _mm256_min_epi16(_mm256_max_epi16(values, _mm256_setzero_si256()), most);
}

VECTORS INLINE __m256i all_brightened(const uint8_t *levels, int16_t factor) {
    __m256i words = _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)levels)), 7);
    return _mm256_min_epi16(_mm256_mulhrs_epi16(words, each(factor)), each(WHITE));
}

VECTORS INLINE __m256i all_away_from(__m256i grey, __m256i values, int16_t factor) {
    __m256i further = _mm256_mulhrs_epi16(_mm256_slli_epi16(minus(values, grey), 3), each(factor));
    return all_up_to(plus(grey, further), each(WHITE));
}

VECTORS INLINE void turn_all(__m256i rgb[3], int16_t turn) {
    __m256i most = _mm256_max_epi16(rgb[0], _mm256_max_epi16(rgb[1], rgb[2]));
    __m256i range = minus(most, _mm256_min_epi16(rgb[0], _mm256_min_epi16(rgb[1], rgb[2])));
    __m256i third = plus(range, range), circle = plus(third, plus(third, third));
    __m256i near_green = plus(third, minus(rgb[2], rgb[0]));
    __m256i near_blue = plus(plus(third, third), minus(rgb[0], rgb[1]));
    __m256i hue = _mm256_blendv_epi8(near_blue, near_green, _mm256_cmpeq_epi16(most, rgb[1]));
    hue = _mm256_blendv_epi8(hue, minus(rgb[1], rgb[2]), _mm256_cmpeq_epi16(most, rgb[0]));
    hue = plus(hue, _mm256_mulhrs_epi16(circle, each(turn)));
    hue = _mm256_min_epu16(hue, _mm256_min_epu16(plus(hue, circle), minus(hue, circle))); /* the one on the circle */
    for (int c = 0; c < 3; c++, hue = minus(hue, third)) {
        __m256i distance = _mm256_abs_epi16(hue);
        distance = _mm256_min_epi16(distance, minus(circle, distance));
        rgb[c] = minus(most, all_up_to(minus(distance, range), range));
    }
}

/* Returns how many pixels it did. */
VECTORS static size_t jitter_vector(Factors factors, uint8_t *row, size_t plane, size_t width) {
    static const int16_t shares[] = {RED_SHARE, GREEN_SHARE, BLUE_SHARE};
    size_t x = 0;
    for (; x + 16 <= width; x += 16) {
        __m256i rgb[3], grey = _mm256_setzero_si256();
        for (size_t c = 0; c < 3; c++) {
            rgb[c] = all_brightened(row + c * plane + x, factors.brightness);
            rgb[c] = all_away_from(each(factors.mean), rgb[c], factors.contrast);
            grey = plus(grey, _mm256_mulhrs_epi16(rgb[c], each(shares[c])));
        }
        for (int c = 0; c < 3; c++) rgb[c] = all_away_from(grey, rgb[c], factors.saturation);
        if (factors.hue) turn_all(rgb, factors.hue);
        for (size_t c = 0; c < 3; c++) {
            __m256i levels = _mm256_srli_epi16(rgb[c], 4);
            __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(levels), _mm256_extracti128_si256(levels, 1));
            _mm_storeu_si128((__m128i *)(row + c * plane + x), bytes);
        }
    }
    return x;
}

/* Adds to `sum`, and returns how many levels it did. A row is short enough for sums of 32 bits. */
VECTORS static size_t sum_vector(const uint8_t *levels, size_t count, int16_t factor, uint64_t *sum) {
    __m256i sums = _mm256_setzero_si256();
    size_t x = 0;
    for (; x + 16 <= count; x += 16)
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(all_brightened(levels + x, factor), each(1)));
    uint32_t lanes[8];
    _mm256_storeu_si256((__m256i *)lanes, sums);
    for (int i = 0; i < 8; i++) *sum += lanes[i];
    return x;
}
#else
#define jitter_vector(factors, row, plane, width) 0
#define sum_vector(levels, count, factor, sum) 0
#endif

static uint64_t brightened_sum(const uint8_t *levels, size_t count, int16_t factor) {
    uint64_t sum = 0;
    uint32_t rest = 0;
    for (size_t x = use_vectors ? sum_vector(levels, count, factor, &sum) : 0; x < count; x++)
        rest += (uint32_t)brightened(levels[x], factor);
    return sum + rest;
}

INLINE int16_t fixed(float value, int one) { return (int16_t)round_down((double)value * one + 0.5); }

void jitter(const View *view, uint8_t *rgb, size_t plane, size_t rows, size_t width, size_t stride) {
    static const uint64_t shares[] = {RED_SHARE, GREEN_SHARE, BLUE_SHARE};
    Factors factors = {fixed(view->brightness, 4096), fixed(view->contrast, 4096), fixed(view->saturation, 4096),
                       fixed(view->hue, 32768), 0};
    if (width == stride && rows * width <= MAX_SIDE) width *= rows, rows = 1;
    uint64_t total = 0;
    for (size_t c = 0; c < 3 && factors.contrast != 4096; c++)
        for (size_t row = 0; row < rows; row++)
            total += shares[c] * brightened_sum(rgb + c * plane + row * stride, width, factors.brightness);
    factors.mean = (int16_t)((total / (rows * width) + (1 << 14)) >> 15);
    for (; rows; rows--, rgb += stride) {
        size_t done = use_vectors ? jitter_vector(factors, rgb, plane, width) : 0;
        uint8_t *rest = rgb + done;
        if (factors.hue) jitter_row(factors, true, rest, rest + plane, rest + 2 * plane, width - done);
        else jitter_row(factors, false, rest, rest + plane, rest + 2 * plane, width - done);
    }
}
