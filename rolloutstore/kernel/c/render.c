/* Crops, shifts, resizes, pads and jitters pictures on their way into the batch. Each stays in cache throughout. */
#include <stdlib.h>

#include "render.h"

struct Renderer {
    Rendering plan;
    const uint8_t *batch; /* a picture's place in it says which view is its own */
    size_t bytes_a_view;
    /* The served picture before its cast. What lies outside the plan's place stays 0. */
    uint8_t *canvas;
    bool canvas_is_planar;
    const View *shown, *filtered; /* the views that the canvas and the filters were made for */
    Filter across, down;
    uint8_t *rgb;     /* some rows of a decoder's picture */
    uint8_t *columns; /* a band of stored rows, transposed */
    uint8_t *blended; /* one channel of it, filtered across */
    uint8_t *narrow;  /* all rows, filtered across */
    size_t narrow_width, narrow_plane;
    const View *picked; /* the view that the next three were made for */
    int32_t *nearest_rows, *nearest_columns;
    size_t run_start, run_stop; /* served columns that follow each other in the stored picture too */
};

static bool is_side(size_t side) { return side > 0 && side <= MAX_SIDE; }

static bool view_fits(const Rendering *plan, const View *view) {
    bool fits = view->height > 0 && view->height <= plan->stored_height && view->width > 0 &&
                view->width <= plan->stored_width && view->hue >= -0.5f && view->hue <= 0.5f;
    float places[] = {view->top, view->left}, factors[] = {view->brightness, view->contrast, view->saturation};
    for (int i = 0; i < 2; i++) fits &= places[i] >= -MAX_SIDE && places[i] <= MAX_SIDE;
    for (int i = 0; i < 3; i++) fits &= factors[i] >= 0 && factors[i] <= MAX_FACTOR;
    return fits;
}

bool rendering_fits(const Rendering *plan, const Conversion *conversion, size_t row_bytes, size_t rows) {
    size_t sides[] = {plan->stored_height, plan->stored_width, plan->height, plan->width, plan->place_height,
                      plan->place_width};
    for (int i = 0; i < 6; i++)
        if (!is_side(sides[i])) return false;
    if (!plan->channels || plan->channels > MAX_CHANNELS || !plan->item || plan->item > 8) return false;
    if (!plan->view_count || rows % plan->view_count) return false;
    for (size_t view = 0; view < plan->view_count; view++)
        if (!view_fits(plan, plan->views + view)) return false;
    Operation operation = conversion->operation;
    return row_bytes == plan->stored_height * plan->stored_width * plan->channels * plan->item &&
           plan->place_height <= plan->height && plan->place_top <= plan->height - plan->place_height &&
           plan->place_width <= plan->width && plan->place_left <= plan->width - plan->place_width &&
           (!plan->blends || plan->item == 1) &&
           (operation == COPY || plan->item == (operation == FLOAT16_TO_FLOAT32 ? 2u : 1u)) &&
           (conversion->channels == 1 || (conversion->channels == plan->channels && !plan->is_planar));
}

size_t rendered_size(const Rendering *plan) { return plan->height * plan->width * plan->channels * plan->item; }

const Rendering *plan_of(const Renderer *renderer) { return &renderer->plan; }

static bool reserve_filter(Filter *filter, size_t inputs, size_t outputs) {
    size_t weights = outputs * most_taps(inputs, outputs);
    *filter = (Filter){.outputs = outputs, .firsts = malloc(outputs * sizeof *filter->firsts),
                       .high = malloc(weights * sizeof *filter->high), .low = malloc(weights * sizeof *filter->low)};
    return filter->firsts && filter->high && filter->low;
}

Renderer *new_renderer(const Rendering *plan, const uint8_t *batch, size_t batch_bytes) {
    Renderer *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    self->plan = *plan, self->batch = batch, self->bytes_a_view = batch_bytes / plan->view_count;
    size_t height = plan->stored_height, width = plan->stored_width;
    self->canvas = calloc(1, rendered_size(plan));
    self->nearest_rows = malloc(plan->place_height * sizeof *self->nearest_rows);
    self->nearest_columns = malloc(plan->place_width * sizeof *self->nearest_columns);
    self->rgb = malloc(3 * (plan->blends ? BAND : height) * width);
    bool is_whole = self->canvas && self->nearest_rows && self->nearest_columns && self->rgb;
    if (plan->blends) {
        self->narrow_width = larger(plan->place_width, BAND);
        self->narrow_plane = (larger(height, BAND) + most_taps(height, plan->place_height)) * self->narrow_width;
        self->narrow = malloc(plan->channels * self->narrow_plane);
        self->columns = malloc((width + most_taps(width, plan->place_width)) * plan->channels * BAND);
        self->blended = malloc(self->narrow_width * BAND);
        is_whole &= reserve_filter(&self->across, width, plan->place_width);
        is_whole &= reserve_filter(&self->down, height, plan->place_height);
        is_whole &= self->narrow && self->columns && self->blended;
    }
    return is_whole ? self : (free_renderer(self), NULL);
}

void free_renderer(Renderer *self) {
    if (!self) return;
    void *owned[] = {self->canvas, self->nearest_rows, self->nearest_columns, self->rgb, self->narrow, self->columns,
                     self->blended, self->across.firsts, self->across.high, self->across.low,
                     self->down.firsts, self->down.high, self->down.low, self};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
}

/* Returns where the picture's place begins in the canvas's first plane. */
static uint8_t *prepare_canvas(Renderer *self, bool is_planar) {
    const Rendering *plan = &self->plan;
    if (self->shown && is_planar != self->canvas_is_planar) memset(self->canvas, 0, rendered_size(plan));
    self->canvas_is_planar = is_planar;
    size_t pixel = plan->item * (is_planar ? 1 : plan->channels);
    return self->canvas + (plan->place_top * plan->width + plan->place_left) * pixel;
}

INLINE bool is_same_box(const View *known, const View *view) {
    return known && !memcmp(known, view, offsetof(View, brightness));
}

/* Filters each band of rows across, and then all of them down, in Pillow's order. */
static void blend(Renderer *self, const View *view, const uint8_t *stored, const Yuv *yuv) {
    const Rendering *plan = &self->plan;
    Filter *across = &self->across, *down = &self->down;
    size_t height = plan->stored_height, width = plan->stored_width, channels = plan->channels;
    if (!is_same_box(self->filtered, view)) {
        make_filter(across, width, view->left, view->width);
        make_filter(down, height, view->top, view->height);
        self->filtered = view;
    }
    size_t rows = smaller(BAND, height), span = across->stop - across->start, narrow_width = self->narrow_width;
    size_t together = yuv || plan->is_planar ? 1 : channels, plane = yuv ? BAND * width : height * width;
    for (size_t next = down->start; next < down->stop; next += BAND) {
        size_t first = smaller(next, height - rows);
        if (yuv) yuv_to_rgb(yuv, first, rows, self->rgb, plane);
        const uint8_t *band = (yuv ? self->rgb : stored + first * width * together) + across->start * together;
        for (size_t c = 0; c < channels; c++) {
            if (c % together == 0)
                transpose(band + c * plane, width * together, rows, span * together, self->columns, BAND);
            apply_filter(across, self->columns + c % together * BAND, together * BAND, BAND, self->blended, BAND);
            uint8_t *narrow = self->narrow + c * self->narrow_plane + first * narrow_width;
            transpose(self->blended, BAND, narrow_width, BAND, narrow, narrow_width);
        }
    }
    uint8_t *place = prepare_canvas(self, true);
    for (size_t c = 0; c < channels; c++)
        apply_filter(down, self->narrow + c * self->narrow_plane + down->start * narrow_width, narrow_width,
                     plan->place_width, place + c * plan->height * plan->width, plan->width);
}

static void find_nearest(int32_t *nearest, size_t outputs, double from, double length, size_t inputs) {
    int64_t first = round_down(from + 0.5);
    for (int64_t output = 0, count = (int64_t)outputs; output < count; output++) {
        int64_t input = length == count ? first + output : round_down(from + (2 * output + 1) * length / (2 * count));
        nearest[output] = (int32_t)(input < 0 ? 0 : smaller((size_t)input, inputs - 1));
    }
}

INLINE void pick(const uint8_t *line, const int32_t *columns, size_t from, size_t to, size_t pixel, uint8_t *out) {
    for (size_t x = from; x < to; x++) memcpy(out + x * pixel, line + (size_t)columns[x] * pixel, pixel);
}

/* Under a shift, most rows and columns follow each other. They are copied at once, and the edges then written over. */
INLINE void take_plane(const Renderer *self, const uint8_t *in, size_t pixel, uint8_t *restrict out) {
    const int32_t *rows = self->nearest_rows, *columns = self->nearest_columns;
    size_t height = self->plan.place_height, width = self->plan.place_width;
    size_t in_stride = self->plan.stored_width * pixel, stride = self->plan.width * pixel;
    size_t start = self->run_start, stop = self->run_stop;
    bool joins = stride == in_stride && stride == width * pixel;
    for (size_t y = 0, end; y < height; y = end) {
        for (end = y + 1; joins && end < height && rows[end] == rows[end - 1] + 1;) end++;
        const uint8_t *line = in + (size_t)rows[y] * in_stride;
        size_t size = (end - y - 1) * stride + (stop - start) * pixel;
        memcpy(out + start * pixel, line + (size_t)columns[start] * pixel, size);
        for (; y < end; y++, line += in_stride, out += stride) {
            pick(line, columns, 0, start, pixel, out);
            pick(line, columns, stop, width, pixel, out);
        }
    }
}

static void take_nearest(Renderer *self, const View *view, const uint8_t *stored, bool is_planar) {
    const Rendering *plan = &self->plan;
    if (!is_same_box(self->picked, view)) {
        int32_t *columns = self->nearest_columns;
        size_t width = plan->place_width, start = 0, stop;
        find_nearest(self->nearest_rows, plan->place_height, view->top, view->height, plan->stored_height);
        find_nearest(columns, width, view->left, view->width, plan->stored_width);
        while (start + 1 < width && columns[start + 1] == columns[0]) start++;
        for (stop = start + 1; stop < width && columns[stop] == columns[stop - 1] + 1;) stop++;
        self->picked = view, self->run_start = start, self->run_stop = stop;
    }
    size_t planes = is_planar ? plan->channels : 1, pixel = plan->item * plan->channels / planes;
    uint8_t *out = prepare_canvas(self, is_planar);
    for (; planes; planes--, out += plan->height * plan->width * pixel) {
        /* Constant sizes make each copy of a pixel a plain move. */
        if (pixel == 1) take_plane(self, stored, 1, out);
        else if (pixel == 2) take_plane(self, stored, 2, out);
        else if (pixel == 3) take_plane(self, stored, 3, out);
        else if (pixel == 4) take_plane(self, stored, 4, out);
        else take_plane(self, stored, pixel, out);
        stored += plan->stored_height * plan->stored_width * pixel;
    }
}

static void paint_canvas(Renderer *self, const View *view, const uint8_t *stored, const Yuv *yuv) {
    const Rendering *plan = &self->plan;
    bool jitters = plan->blends && plan->channels == 3 &&
                   (view->brightness != 1 || view->contrast != 1 || view->saturation != 1 || view->hue != 0);
    bool is_copy = view->height == plan->place_height && view->width == plan->place_width &&
                   view->top == round_down(view->top) && view->left == round_down(view->left);
    if (plan->blends && (yuv || jitters || !is_copy)) {
        blend(self, view, stored, yuv);
    } else {
        if (yuv) yuv_to_rgb(yuv, 0, yuv->height, self->rgb, yuv->height * yuv->width);
        take_nearest(self, view, yuv ? self->rgb : stored, yuv || plan->is_planar);
    }
    if (jitters)
        jitter(view, prepare_canvas(self, true), plan->height * plan->width, plan->place_height, plan->place_width,
               plan->width);
    self->shown = view;
}

void render(const Conversion *conversion, const uint8_t *stored, const Yuv *yuv, bool again, uint8_t *out) {
    Renderer *self = conversion->renderer;
    const Rendering *plan = &self->plan;
    const View *view = plan->views + (size_t)(out - self->batch) / self->bytes_a_view;
    if (!again || memcmp(view, self->shown, sizeof *view)) paint_canvas(self, view, stored, yuv);
    Conversion cast = *conversion;
    cast.renderer = NULL;
    size_t pixels = plan->height * plan->width;
    if (self->canvas_is_planar == plan->is_planar || plan->channels == 1)
        convert_rows(&cast, self->canvas, 1, rendered_size(plan), out);
    else
        serve_planes(&cast, self->canvas, pixels, plan->channels, pixels, cast.channels > 1, 0, pixels, out);
}

void render_rows(const Conversion *conversion, const uint8_t *in, size_t rows, size_t row_bytes, uint8_t *out) {
    for (size_t row = 0, size = converted_size(conversion, row_bytes); row < rows; row++)
        render(conversion, in + row * row_bytes, NULL, false, out + row * size);
}
