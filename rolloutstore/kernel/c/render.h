/* What the files that work on pictures share. */
#ifndef ROLLOUTSTORE_RENDER_H
#define ROLLOUTSTORE_RENDER_H

#include "kernel.h"

enum { BAND = 32 }; /* rows that are filtered side by side, one in each byte of a vector */

/* resample.c: Pillow's bilinear filter, to the bit. */
typedef struct {
    size_t outputs, taps; /* every output has equally many taps, an even number */
    size_t start, stop;   /* the inputs that have any weight */
    int32_t *firsts;      /* each output's first input, counted from `start` */
    int16_t *high, *low;  /* a weight has 22 bits, and these are its halves */
} Filter;

size_t most_taps(size_t inputs, size_t outputs);
void make_filter(Filter *filter, size_t inputs, double from, double length);
/* Blends lines of `width` bytes. It may read, with no weight, `taps` lines past the filter's last. */
void apply_filter(const Filter *filter, const uint8_t *in, size_t in_stride, size_t width, uint8_t *out,
                  size_t out_stride);
void transpose(const uint8_t *in, size_t in_stride, size_t rows, size_t columns, uint8_t *out, size_t out_stride);

INLINE int16_t lesser(int16_t a, int16_t b) { return a < b ? a : b; }
INLINE int16_t greater(int16_t a, int16_t b) { return a > b ? a : b; }
INLINE int16_t up_to(int16_t value, int16_t most) { return lesser(greater(value, 0), most); }

/* planes.c. Red, green and blue each have a plane, and those lie `plane` bytes apart. */
typedef struct {
    int16_t black, luma; /* luma's value for black, times 8. The others are factors, times 2 ** 13 */
    int16_t blue_from_u, green_from_u, green_from_v, red_from_v;
} Matrix;

/* A decoder's picture: luma, and then U and V at half its height and width. */
typedef struct {
    const uint8_t *data;
    size_t height, width;
    Matrix matrix;
} Yuv;

void yuv_to_rgb(const Yuv *yuv, size_t first_row, size_t rows, uint8_t *out, size_t plane);
/* Converts `pixels` of each plane into a served row of `row_pixels`, from its pixel `first` on. */
void serve_planes(const Conversion *conversion, const uint8_t *in, size_t plane, size_t channels, size_t pixels,
                  bool is_planar, size_t first, size_t row_pixels, uint8_t *row);

/* jitter.c */
void jitter(const View *view, uint8_t *rgb, size_t plane, size_t rows, size_t width, size_t stride);

/* render.c. The picture is `stored` or else `yuv`. With `again`, it is the one that was rendered last. */
void render(const Conversion *conversion, const uint8_t *stored, const Yuv *yuv, bool again, uint8_t *out);

#endif
