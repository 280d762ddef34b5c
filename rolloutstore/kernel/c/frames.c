/* Serves decoded frames, fresh from a decoder or out of the frame cache. kernel/frames.py describes their bytes. */
#include <stdlib.h>

#include "render.h"

enum { IS_YUV_AT = 4, KEY_AT = 8, MATRIX_AT = 16, YUV_ROWS = 8 };

/* A frame's size with its header, or 0 unless one of the job's shape lies whole at this offset. */
static size_t frame_size(const Frames *job, size_t offset) {
    if (offset > job->size || job->size - offset < FRAME_HEADER) return 0;
    bool is_yuv = load32(job->data + offset + IS_YUV_AT);
    if (is_yuv && (job->height % 2 || job->width % 2 || job->channels != 3)) return 0;
    size_t size = FRAME_HEADER + job->height * job->width * job->channels / (is_yuv ? 2 : 1);
    return size <= job->size - offset ? size : 0;
}

uint32_t frame_checksum(const uint8_t *frame, size_t size) { return crc32c_of_thirds(frame + 4, size - 4); }

static void serve_yuv(const Conversion *conversion, const Yuv *yuv, uint8_t *scratch, uint8_t *out) {
    size_t plane = YUV_ROWS * yuv->width;
    for (size_t row = 0; row < yuv->height; row += YUV_ROWS) {
        size_t rows = smaller(YUV_ROWS, yuv->height - row);
        yuv_to_rgb(yuv, row, rows, scratch, plane);
        serve_planes(conversion, scratch, plane, 3, rows * yuv->width, conversion->channels > 1, row * yuv->width,
                     yuv->height * yuv->width, out);
    }
}

Status serve_frames(const Frames *job) {
    const Conversion *conversion = &job->conversion;
    uint8_t *scratch = malloc(3 * YUV_ROWS * job->width);
    if (!scratch) return NO_MEMORY;
    size_t row_bytes = job->height * job->width * job->channels;
    for (size_t i = 0; i < job->count; i++) {
        size_t size = frame_size(job, (size_t)job->offsets[i]);
        bool again = i && job->served[i - 1] && job->offsets[i] == job->offsets[i - 1];
        const uint8_t *frame = job->data + (size ? job->offsets[i] : 0);
        job->served[i] = size && (!job->keys || (load64(frame + KEY_AT) == job->keys[i] &&
                                                 (again || load32(frame) == frame_checksum(frame, size))));
        if (!job->served[i]) continue;
        bool is_yuv = size < FRAME_HEADER + row_bytes;
        Yuv yuv = {frame + FRAME_HEADER, job->height, job->width, {0}};
        memcpy(&yuv.matrix, frame + MATRIX_AT, sizeof yuv.matrix);
        uint8_t *out = job->out + (size_t)job->places[i] * converted_size(conversion, row_bytes);
        if (conversion->renderer) render(conversion, yuv.data, is_yuv ? &yuv : NULL, again, out);
        else if (is_yuv) serve_yuv(conversion, &yuv, scratch, out);
        else convert_rows(conversion, yuv.data, 1, row_bytes, out);
    }
    finish_streaming();
    free(scratch);
    return OK;
}
