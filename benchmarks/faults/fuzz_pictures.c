/* Fuzzes the kernel's work on pictures. fuzz_kernel.sh builds it with the sanitizers.

   Each round invents a rendering, now and then one that makes no sense. Whatever the kernel accepts is run with and
   without vectors, in buffers of their exact size, and both must give the same bytes. Decoded frames are also served
   from damaged files, and from any offset: none but a sound one may come out. */
#include <math.h>

#include "fuzz.h"
#include "render.h"

enum { VIEWS = 2, ROWS = 4 };
static uint64_t rendered, refused, damaged;

static uint8_t *noise(size_t size) {
    uint8_t *data = malloc(size);
    bool is_extreme = !below(3);
    for (size_t i = 0; i < size; i++) data[i] = (uint8_t)(is_extreme ? 255 * below(2) : below(256));
    return data;
}

static size_t side(void) { return 1 + (below(60) ? skewed(7) : skewed(11)); }

/* From 0 to `most`, often at an end or whole. */
static float up_to_about(double most) {
    static const float strange[] = {NAN, INFINITY, -INFINITY, -1, 1e-38f, 1e-3f, MAX_SIDE, -MAX_SIDE, 1e30f};
    if (!below(200)) return strange[below(9)];
    double value = most * (double)(below(4) ? below(1 << 20) : below(2) << 20) / (1 << 20);
    return (float)(below(3) ? value : ceil(value));
}

static View invent_view(const Rendering *plan) {
    float height = (float)plan->stored_height, width = (float)plan->stored_width;
    View view = {0, 0, height, width, 1, 1, 1, 0};
    if (below(3)) view.height = up_to_about(height), view.width = up_to_about(width);
    float reach = (float)(below(2) ? skewed(8) : 0);
    view.top = up_to_about(height - view.height + 2 * reach) - reach;
    view.left = up_to_about(width - view.width + 2 * reach) - reach;
    if (below(2)) {
        double most = below(2) ? 2 : MAX_FACTOR;
        view.brightness = up_to_about(most), view.contrast = up_to_about(most), view.saturation = up_to_about(most);
        view.hue = below(2) ? up_to_about(1) - 0.5f : 0;
    }
    return view;
}

static Rendering invent_plan(bool is_frame, View *views) {
    Rendering plan = {side(), side(), below(2) ? 3 : is_frame ? 1 : 1 + skewed(4), 1, !is_frame && !below(3), below(4)};
    if (plan.stored_height * plan.stored_width > 1 << 15) plan.stored_height = 1 + below(8);
    if (is_frame && below(8)) plan.stored_height += plan.stored_height % 2, plan.stored_width += plan.stored_width % 2;
    if (!plan.blends && !is_frame) plan.item = (size_t)1 << below(4);
    bool keeps_size = !below(3), has_bars = !below(3);
    plan.place_height = keeps_size ? plan.stored_height : 1 + skewed(7);
    plan.place_width = keeps_size ? plan.stored_width : 1 + skewed(8);
    plan.place_top = has_bars ? skewed(3) : 0, plan.place_left = has_bars && below(2) ? skewed(3) : 0;
    plan.height = plan.place_height + 2 * plan.place_top, plan.width = plan.place_width + plan.place_left;
    size_t *numbers[] = {&plan.place_top, &plan.place_left, &plan.place_height, &plan.place_width, &plan.height};
    if (!below(40)) *numbers[below(5)] += below(2) ? below(5) - 2 : (size_t)1 << 63;
    for (int i = 0; i < VIEWS; i++) views[i] = invent_view(&plan);
    plan.views = views, plan.view_count = VIEWS;
    return plan;
}

/* Two sealed frames, each as planes or as it is. The second ends with the buffer. */
static uint8_t *invent_frames(const Rendering *plan, size_t row_bytes, int64_t offsets[2], size_t *size) {
    bool can_be_yuv = plan->channels == 3 && plan->stored_height % 2 == 0 && plan->stored_width % 2 == 0;
    bool is_yuv[] = {can_be_yuv && below(4), can_be_yuv && below(4)};
    size_t sizes[] = {FRAME_HEADER + row_bytes / (1 + is_yuv[0]), FRAME_HEADER + row_bytes / (1 + is_yuv[1])};
    uint8_t *data = noise(*size = sizes[0] + sizes[1]);
    for (int i = 0; i < 2; i++) {
        uint8_t *frame = data + (offsets[i] = i ? (int64_t)sizes[0] : 0);
        store32(frame + 4, is_yuv[i]);
        store64(frame + 8, 100 + (uint64_t)i);
        if (below(4)) memcpy(frame + 16, &(Matrix){128, 9539, 16525, -3209, -6660, 13075}, sizeof(Matrix));
        store32(frame, frame_checksum(frame, sizes[i]));
    }
    return data;
}

static void try_damaged(Frames job, const int64_t offsets[2]) {
    size_t at = below(2) ? (size_t)offsets[below(2)] + below(FRAME_HEADER) : below(job.size);
    bool is_cut = !below(4);
    uint8_t *data = exact_copy(job.data, job.size = is_cut ? at + !at : job.size);
    if (!is_cut) data[at] ^= (uint8_t)(1 + below(255));
    int64_t wild[] = {offsets[0], offsets[1], (int64_t)(1 + below(job.size)), -(int64_t)skewed(62) - 1};
    job.data = data, job.offsets = wild, job.keys = (uint64_t[]){100, 101, 100, 100};
    require(serve_frames(&job) == OK, "no memory");
    bool hits_first = at < (size_t)offsets[1];
    require(job.served[0] == !hits_first && job.served[1] == (hits_first && !is_cut), "a damaged frame was served");
    require(!job.served[2] && !job.served[3], "something that is no frame was served");
    job.keys = NULL; /* even unchecked, nothing may be read or written out of place */
    serve_frames(&job);
    damaged++;
    free(data);
}

static void play_round(void) {
    bool is_frame = below(2), renders = !is_frame || below(3);
    View *views = malloc(VIEWS * sizeof *views);
    Rendering plan = invent_plan(is_frame, views);
    size_t row_bytes = plan.stored_height * plan.stored_width * plan.channels * plan.item;
    Operation operation = plan.item == 1 ? (Operation)below(3) : COPY;
    Conversion conversion = {operation, operation != COPY && !plan.is_planar && below(2) ? plan.channels : 1, 0.5f};
    if (renders && !rendering_fits(&plan, &conversion, row_bytes, ROWS)) {
        refused++;
        free(views);
        return;
    }
    size_t size = ROWS * row_bytes;
    size_t out_bytes = ROWS * converted_size(&conversion, renders ? rendered_size(&plan) : row_bytes);
    int64_t own[2];
    uint8_t *data = is_frame ? invent_frames(&plan, row_bytes, own, &size) : noise(size), *outs[2], served[ROWS];
    for (int i = 0; i < 2; i++) {
        use_vectors = i && has_vectors();
        conversion.streams = use_vectors && below(2);
        outs[i] = memset(malloc(out_bytes), i, out_bytes);
        conversion.renderer = renders ? new_renderer(&plan, outs[i], out_bytes) : NULL;
        if (is_frame) {
            int64_t offsets[] = {own[0], own[0], own[0], own[1]}, places[] = {1, 0, 3, 2};
            Frames job = {data, size, plan.stored_height, plan.stored_width, plan.channels, ROWS, offsets, places,
                          (uint64_t[]){100, 100, 100, 101}, conversion, outs[i], served};
            if (i) try_damaged(job, own);
            require(serve_frames(&job) == OK && !memchr(served, 0, ROWS), "a sound frame was refused");
        } else {
            convert_rows(&conversion, data, ROWS, row_bytes, outs[i]);
        }
        finish_streaming();
        free_renderer(conversion.renderer);
    }
    require(!memcmp(outs[0], outs[1], out_bytes), "the vector and the portable code disagree");
    rendered++;
    free(outs[0]);
    free(outs[1]);
    free(data);
    free(views);
}

int main(int count, char **arguments) {
    if (count != 3) return fprintf(stderr, "usage: %s SECONDS SEED\n", arguments[0]), 2;
    time_t end = time(NULL) + atol(arguments[1]);
    state = strtoull(arguments[2], NULL, 10);
    crc32c_init();
    do play_round(), round_number++;
    while (time(NULL) < end);
    printf("%llu batches of pictures, %llu refused renderings, %llu damaged files; "
           "no sanitizer report and no wrong pixel\n",
           (unsigned long long)rendered, (unsigned long long)refused, (unsigned long long)damaged);
    return 0;
}
