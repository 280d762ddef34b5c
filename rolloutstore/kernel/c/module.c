/* The Python face of the kernel: takes buffers, checks that they fit each other, and releases the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "kernel.h"

/* From Python 3.12 on this macro takes no reference, so a wheel that was built there would free None under 3.11. */
#undef Py_RETURN_NONE

static const char SOURCE[] = "rolloutstore.source";
#define MAX_BYTES ((size_t)1 << 56)
#define MAX_CHUNK_BYTES ((size_t)1 << 31)

enum { BUFFERS = 7 }; /* the last is for a rendering's views */

/* Defines a method whose body may fill `buffers` and `conversion`. They are released however it returns. */
#define METHOD(name) \
    static PyObject *name##_body(PyObject *args, Py_buffer *buffers, Conversion *conversion); \
    static PyObject *name(PyObject *module, PyObject *args) { \
        Py_buffer buffers[BUFFERS] = {{0}}; \
        Conversion conversion = {0}; \
        PyObject *result = name##_body(args, buffers, &conversion); \
        free_renderer(conversion.renderer); \
        for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(buffers + i); \
        return result; \
    } \
    static PyObject *name##_body(PyObject *args, Py_buffer *buffers, Conversion *conversion)
#define ITEMS(buffer) ((size_t)(buffer)->len / 8)
#define REQUIRE(condition) \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "the kernel requires %s", #condition)

typedef struct {
    Source source;
    Py_buffer buffers[4];
} HeldSource;

static bool multiply(size_t a, size_t b, size_t *product) {
    *product = a * b;
    return !b || a <= MAX_BYTES / b;
}

static bool all_below(const Py_buffer *indices, size_t limit) {
    bool below = true;
    for (size_t i = 0; i < ITEMS(indices); i++) below &= ((const uint64_t *)indices->buf)[i] < limit;
    return below;
}

static bool source_fits(const Source *source, size_t table_bytes, size_t expected_bytes, size_t flags) {
    size_t bytes, units;
    if (!source->row_bytes || !source->rows || !multiply(source->rows, source->row_bytes, &bytes)) return false;
    if (source->layout <= BITS) {
        if (source->layout == BITS) bytes = (bytes + 7) / 8;
        if (source->unit > 30 || source->offset > source->size || bytes > source->size - source->offset) return false;
        units = ((source->size - 1) >> source->unit) + 1;
        return table_bytes == 4 * units && flags == units;
    }
    if (!source->unit || !multiply(source->unit, source->row_bytes, &bytes) || bytes >= MAX_CHUNK_BYTES) return false;
    units = (source->rows - 1) / source->unit + 1;
    if (table_bytes != 16 * units || (expected_bytes && expected_bytes != 4 * units)) return false;
    if (source->layout != KEYFRAME_CHUNKS) return flags == units;
    return flags == first_key_flag(units, source->size) && source->row_bytes <= MAX_KEY_ROW;
}

static void free_source(PyObject *capsule) {
    HeldSource *held = PyCapsule_GetPointer(capsule, SOURCE);
    for (int i = 0; i < 4; i++) PyBuffer_Release(held->buffers + i);
    free(held);
}

METHOD(py_source) {
    Py_buffer *data = buffers, *table = buffers + 1, *expected = buffers + 2, *checked = buffers + 3;
    Py_ssize_t layout, rows, row_bytes, offset, unit;
    if (!PyArg_ParseTuple(args, "ny*y*y*w*nnnn", &layout, data, table, expected, checked, &rows, &row_bytes, &offset,
                          &unit))
        return NULL;
    Source source = {(Layout)layout, data->buf, data->len, rows, row_bytes, offset, unit, table->buf,
                     expected->len ? expected->buf : NULL, checked->buf};
    REQUIRE(layout >= FLAT && layout <= KEYFRAME_CHUNKS);
    REQUIRE(source_fits(&source, table->len, expected->len, checked->len));
    HeldSource *held = malloc(sizeof *held);
    PyObject *capsule = held ? PyCapsule_New(held, SOURCE, free_source) : PyErr_NoMemory();
    if (!capsule) return free(held), NULL;
    held->source = source;
    for (int i = 0; i < 4; i++) held->buffers[i] = buffers[i], buffers[i].obj = NULL; /* the capsule's from now on */
    return capsule;
}

/* The source that was last looked up for the slots that share an entry. */
typedef struct {
    int64_t slot;
    const Source *source;
} Found;

/* Finds each run's source, and takes a reference to it, so that another thread may drop it from the list meanwhile.
   Returns 1, or 0 if one has no handle yet, or -1 with an exception set. */
static int hold_sources(PyObject *handles, const int64_t *slots, const Gather *job, Found *found, size_t entries,
                        const Source **sources, PyObject ***held) {
    for (size_t run = 0; run < job->runs; run++) {
        sources[run] = NULL;
        if (job->rows[run] < 0) continue;
        Found *entry = found + ((size_t)slots[run] & (entries - 1));
        if (!entry->source || entry->slot != slots[run]) {
            PyObject *handle = PyList_GetItem(handles, (Py_ssize_t)slots[run]);
            if (handle == Py_None) return 0;
            const Source *source = handle ? PyCapsule_GetPointer(handle, SOURCE) : NULL;
            if (!source) return -1;
            if (source->row_bytes != job->row_bytes || (source->layout == BITS && !is_plain_copy(&job->conversion)))
                return PyErr_SetString(PyExc_ValueError, "a source does not fit the gather"), -1;
            *entry = (Found){slots[run], source};
            *(*held)++ = Py_NewRef(handle);
        }
        sources[run] = entry->source;
    }
    return 1;
}

static bool conversion_fits(Py_ssize_t operation, Py_ssize_t channels, Py_ssize_t row_bytes) {
    return operation >= COPY && operation <= FLOAT16_TO_FLOAT32 && row_bytes > 0 &&
           (size_t)row_bytes < MAX_CHUNK_BYTES && channels > 0 && channels <= row_bytes &&
           row_bytes % (channels * (operation == FLOAT16_TO_FLOAT32 ? 2 : 1)) == 0;
}

/* Fills `conversion` from Python's, for `rows` rows of `row_bytes` that fill `out`. NULL is an error. */
static PyObject *parse_conversion(PyObject *given, Py_buffer *buffers, Py_ssize_t row_bytes, size_t rows,
                                  const Py_buffer *out, Conversion *conversion) {
    Py_ssize_t operation, channels;
    PyObject *rendering, *keep;
    if (!PyArg_ParseTuple(given, "nnfOO", &operation, &channels, &conversion->scale, &rendering, &keep)) return NULL;
    REQUIRE(conversion_fits(operation, channels, row_bytes));
    conversion->operation = (Operation)operation, conversion->channels = channels;
    Rendering plan;
    size_t size = row_bytes;
    if (rendering != Py_None) {
        Py_buffer *views = buffers + BUFFERS - 1;
        int is_planar, blends;
        if (!PyArg_ParseTuple(rendering, "(nnn)npp(nn)(nnnn)y*", &plan.stored_height, &plan.stored_width,
                              &plan.channels, &plan.item, &is_planar, &blends, &plan.height, &plan.width,
                              &plan.place_top, &plan.place_left, &plan.place_height, &plan.place_width, views))
            return NULL;
        plan.is_planar = is_planar, plan.blends = blends;
        plan.views = views->buf, plan.view_count = views->len / sizeof(View);
        REQUIRE(rendering_fits(&plan, conversion, row_bytes, rows));
        size = rendered_size(&plan);
    }
    REQUIRE(multiply(rows, converted_size(conversion, size), &size) && size == (size_t)out->len);
    if (rendering == Py_None || !size) return Py_None;
    return (conversion->renderer = new_renderer(&plan, out->buf, size)) ? Py_None : PyErr_NoMemory();
}

METHOD(py_gather) {
    Py_buffer *slots = buffers, *rows = buffers + 1, *out = buffers + 2;
    PyObject *handles, *given;
    Py_ssize_t count, row_bytes, revisit;
    if (!PyArg_ParseTuple(args, "O!y*y*nnw*nO", &PyList_Type, &handles, slots, rows, &count, &row_bytes, out, &revisit,
                          &given))
        return NULL;
    size_t slot_count = PyList_Size(handles), all_rows, entries = 1;
    REQUIRE(count > 0 && revisit >= 0 && multiply(ITEMS(rows), count, &all_rows));
    REQUIRE(slots->len == rows->len && all_below(slots, slot_count));
    if (!parse_conversion(given, buffers, row_bytes, all_rows, out, conversion)) return NULL;
    Gather job = {.rows = rows->buf, .runs = ITEMS(rows), .count = count, .row_bytes = row_bytes,
                  .revisit = revisit, .conversion = *conversion, .out = out->buf};

    /* Time and memory follow the runs, however many slots there are. */
    while (entries < smaller(slot_count, job.runs)) entries *= 2;
    Found *found = calloc(entries, sizeof *found);
    const Source **sources = malloc((job.runs + 1) * sizeof *sources);
    PyObject **held = malloc((job.runs + 1) * sizeof *held), **held_end = held;
    int ready = found && sources && held ? hold_sources(handles, slots->buf, &job, found, entries, sources, &held_end)
                                         : (PyErr_NoMemory(), -1);
    Status status = OK;
    if (ready > 0) {
        job.sources = sources;
        Py_BEGIN_ALLOW_THREADS
        status = gather(&job);
        Py_END_ALLOW_THREADS
    }
    for (PyObject **handle = held; handle != held_end; handle++) Py_DECREF(*handle);
    free(held);
    free(sources);
    free(found);
    if (ready <= 0) return ready ? NULL : Py_NewRef(Py_None);
    if (status == NO_MEMORY) return PyErr_NoMemory();
    return Py_BuildValue("inn", status, (Py_ssize_t)job.failed_run, (Py_ssize_t)job.decoded_bytes);
}

enum { STREAM_FRAME_BYTES = 1 << 17 }; /* a batch of such frames leaves the cache before it is used */

METHOD(py_convert) {
    Py_buffer *rows = buffers, *out = buffers + 1;
    PyObject *given;
    Py_ssize_t row_bytes;
    if (!PyArg_ParseTuple(args, "y*nw*O", rows, &row_bytes, out, &given)) return NULL;
    REQUIRE(row_bytes > 0 && rows->len % row_bytes == 0);
    if (!parse_conversion(given, buffers, row_bytes, rows->len / row_bytes, out, conversion)) return NULL;
    conversion->streams = use_vectors && out->len >= STREAM_FRAME_BYTES;
    Py_BEGIN_ALLOW_THREADS
    convert_rows(conversion, rows->buf, rows->len / row_bytes, row_bytes, out->buf);
    finish_streaming();
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

METHOD(py_serve_frames) {
    Py_buffer *data = buffers, *offsets = buffers + 1, *places = buffers + 2, *keys = buffers + 3;
    Py_buffer *out = buffers + 4, *served = buffers + 5;
    PyObject *given;
    Py_ssize_t height, width, channels, rows;
    if (!PyArg_ParseTuple(args, "y*(nnn)y*y*y*w*nOw*", data, &height, &width, &channels, offsets, places, keys, out,
                          &rows, &given, served))
        return NULL;
    REQUIRE(height > 0 && height <= MAX_SIDE && width > 0 && width <= MAX_SIDE && (channels == 1 || channels == 3));
    REQUIRE(places->len == offsets->len && (!keys->len || keys->len == offsets->len));
    REQUIRE((size_t)served->len == ITEMS(offsets) && all_below(places, rows));
    if (!parse_conversion(given, buffers, height * width * channels, rows, out, conversion)) return NULL;
    REQUIRE(conversion->operation != FLOAT16_TO_FLOAT32);
    REQUIRE(conversion->channels == 1 || conversion->channels == (size_t)channels);
    const Rendering *plan = conversion->renderer ? plan_of(conversion->renderer) : NULL;
    REQUIRE(!plan || (plan->stored_height == (size_t)height && plan->stored_width == (size_t)width));
    REQUIRE(!plan || (plan->channels == (size_t)channels && !plan->is_planar));
    conversion->streams = use_vectors && out->len >= STREAM_FRAME_BYTES;
    Frames job = {data->buf, data->len, height, width, channels, ITEMS(offsets), offsets->buf, places->buf,
                  keys->len ? keys->buf : NULL, *conversion, out->buf, served->buf};
    Status status;
    Py_BEGIN_ALLOW_THREADS
    status = serve_frames(&job);
    Py_END_ALLOW_THREADS
    return status == NO_MEMORY ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

METHOD(py_frame_checksum) {
    Py_buffer *frame = buffers;
    uint32_t checksum;
    if (!PyArg_ParseTuple(args, "y*", frame)) return NULL;
    REQUIRE(frame->len >= FRAME_HEADER);
    Py_BEGIN_ALLOW_THREADS
    checksum = frame_checksum(frame->buf, frame->len);
    Py_END_ALLOW_THREADS
    return PyLong_FromUnsignedLong(checksum);
}

METHOD(py_encode_keyframes) {
    Py_buffer *rows = buffers;
    Py_ssize_t chunk_rows, row_bytes, pixel;
    size_t chunk_bytes, size;
    if (!PyArg_ParseTuple(args, "y*nnn", rows, &chunk_rows, &row_bytes, &pixel)) return NULL;
    REQUIRE(row_bytes > 0 && row_bytes <= MAX_KEY_ROW && pixel > 0 && pixel <= row_bytes);
    REQUIRE(chunk_rows > 0 && chunk_rows <= MAX_KEY_ROW);
    REQUIRE(multiply(chunk_rows, row_bytes, &chunk_bytes) && chunk_bytes <= MAX_CHUNK_BYTES / 2);
    REQUIRE(rows->len > 0 && rows->len % row_bytes == 0 && (size_t)rows->len <= chunk_bytes);
    uint8_t *out = malloc(keyframe_bound(chunk_rows, row_bytes));
    if (!out) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    size = keyframe_encode(rows->buf, rows->len / row_bytes, chunk_rows, row_bytes, pixel, out);
    Py_END_ALLOW_THREADS
    PyObject *chunk = size ? PyBytes_FromStringAndSize((const char *)out, (Py_ssize_t)size) : PyErr_NoMemory();
    free(out);
    return chunk;
}

METHOD(py_permute) {
    Py_buffer *indices = buffers;
    Py_ssize_t size;
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "w*nK", indices, &size, &key)) return NULL;
    REQUIRE(size > 0 && (size_t)size <= MAX_BYTES && all_below(indices, size));
    permute(indices->buf, ITEMS(indices), size, key);
    return Py_NewRef(Py_None);
}

METHOD(py_locate) {
    Py_buffer *bounds = buffers, *indices = buffers + 1, *out = buffers + 2;
    if (!PyArg_ParseTuple(args, "y*y*w*", bounds, indices, out)) return NULL;
    REQUIRE(indices->len == out->len);
    locate(bounds->buf, ITEMS(bounds), indices->buf, ITEMS(indices), out->buf);
    return Py_NewRef(Py_None);
}

METHOD(py_tree_set) {
    Py_buffer *tree = buffers, *indices = buffers + 1, *values = buffers + 2;
    Py_ssize_t leaves;
    if (!PyArg_ParseTuple(args, "w*ny*y*", tree, &leaves, indices, values)) return NULL;
    REQUIRE(leaves > 0 && tree_size(leaves) == ITEMS(tree));
    REQUIRE(indices->len == values->len && all_below(indices, leaves));
    tree_set(tree->buf, leaves, indices->buf, values->buf, ITEMS(indices));
    return Py_NewRef(Py_None);
}

METHOD(py_tree_draw) {
    Py_buffer *tree = buffers, *fractions = buffers + 1, *out = buffers + 2;
    Py_ssize_t leaves;
    if (!PyArg_ParseTuple(args, "y*nw*w*", tree, &leaves, fractions, out)) return NULL;
    REQUIRE(leaves > 0 && tree_size(leaves) == ITEMS(tree) && fractions->len == out->len);
    tree_draw(tree->buf, leaves, fractions->buf, ITEMS(out), out->buf);
    return Py_NewRef(Py_None);
}

static PyObject *pick_from_rows(Py_buffer *rows, size_t count, size_t item_bytes, const uint64_t *keys, size_t wanted,
                                uint8_t *out) {
    size_t longest = 0;
    for (size_t i = 0; i < count; i++)
        if ((size_t)rows[i].len / item_bytes > longest) longest = (size_t)rows[i].len / item_bytes;
    REQUIRE(longest <= UINT32_MAX);
    uint32_t *scratch = malloc((wanted + longest / 32 + 1) * sizeof *scratch);
    if (!scratch) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count; i++) {
        size_t items = (size_t)rows[i].len / item_bytes;
        pick_items(rows[i].buf, items, item_bytes, keys[i], wanted, scratch, out + i * wanted * item_bytes);
    }
    Py_END_ALLOW_THREADS
    free(scratch);
    return Py_NewRef(Py_None);
}

METHOD(py_pick_items) {
    Py_buffer *keys = buffers, *out = buffers + 1;
    PyObject *list, *result = NULL;
    Py_ssize_t item_bytes, wanted;
    size_t row_bytes, bytes, count, held = 0;
    if (!PyArg_ParseTuple(args, "O!ny*nw*", &PyList_Type, &list, &item_bytes, keys, &wanted, out)) return NULL;
    count = (size_t)PyList_Size(list);
    REQUIRE(item_bytes > 0 && wanted > 0 && count > 0 && ITEMS(keys) == count);
    REQUIRE(multiply(wanted, item_bytes, &row_bytes) && multiply(count, row_bytes, &bytes) && bytes == (size_t)out->len);
    Py_buffer *rows = malloc(count * sizeof *rows);
    if (!rows) return PyErr_NoMemory();
    while (held < count && !PyObject_GetBuffer(PyList_GetItem(list, (Py_ssize_t)held), rows + held, PyBUF_SIMPLE)) held++;
    if (held == count) result = pick_from_rows(rows, count, item_bytes, keys->buf, wanted, out->buf);
    while (held) PyBuffer_Release(rows + --held);
    free(rows);
    return result;
}

/* Turns the vector paths on, if wanted and the CPU has them, and returns the name of the paths that run. */
static PyObject *py_use_vectors(PyObject *module, PyObject *wanted) {
    use_vectors = wanted == Py_True && has_vectors();
    return PyUnicode_FromString(use_vectors ? VECTOR_NAME : "portable");
}

static PyMethodDef methods[] = {
    {"source", py_source, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"convert", py_convert, METH_VARARGS, NULL},
    {"serve_frames", py_serve_frames, METH_VARARGS, NULL},
    {"frame_checksum", py_frame_checksum, METH_VARARGS, NULL},
    {"encode_keyframes", py_encode_keyframes, METH_VARARGS, NULL},
    {"pick_items", py_pick_items, METH_VARARGS, NULL},
    {"permute", py_permute, METH_VARARGS, NULL},
    {"locate", py_locate, METH_VARARGS, NULL},
    {"tree_set", py_tree_set, METH_VARARGS, NULL},
    {"tree_draw", py_tree_draw, METH_VARARGS, NULL},
    {"use_vectors", py_use_vectors, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_init();
    lz4_init();
    return PyModule_Create(&definition);
}
