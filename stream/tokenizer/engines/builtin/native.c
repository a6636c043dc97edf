/* The module. Texts are divided into stretches and normalized under the GIL, and threads encode those without it. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "tables.h"
#include "stretches.h"
#include "pieces.h"
#include "merging.h"
#include "cache.h"

#define MOST_THREADS 16
#define FEWEST_BYTES_A_THREAD 100000

/* ---- Making tables ---- */

/* Zeros, for a table that is read at random. */
static void *mapped(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) return PyErr_NoMemory();
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);
#endif
    return start;
}

static int fill(Map *map, PyObject *rows) {
    size_t count = PyBytes_GET_SIZE(rows) / sizeof(Row), size = 2;
    for (map->shift = 63; size < 2 * count; size *= 2) map->shift--;
    if (!(map->rows = PyMem_RawMalloc(size * sizeof(Row)))) return PyErr_NoMemory(), 0;
    memset(map->rows, 0xFF, size * sizeof(Row));
    for (const Row *row = (const Row *)PyBytes_AS_STRING(rows); count--; row++)
        *find(map, row->left, row->right) = *row;
    return 1;
}

static size_t merges_bytes(const Merges *merges) { return sizeof(uint64_t) << (64 - merges->shift); }

/* Cuckoo hashing: a merge takes its place, and sends the one that was there to its other place. */
static int is_placed(Merges *merges, uint64_t merge) {
    uint64_t *place = NULL;
    for (int tries = 0; tries < 500 && merge != UINT64_MAX; tries++) {
        uint64_t *first = place_of(merges, merge >> RANK_BITS, 0), moved;
        place = place == first ? place_of(merges, merge >> RANK_BITS, 1) : first;
        moved = *place, *place = merge, merge = moved;
    }
    return merge == UINT64_MAX;
}

/* `given` has three ids for each rank: two, and what they become. */
static int fill_merges(Merges *merges, PyObject *given) {
    const int32_t(*ids)[3] = (const void *)PyBytes_AS_STRING(given);
    size_t count = PyBytes_GET_SIZE(given) / sizeof *ids, rank = 0;
    if (!(merges->merged_ids = PyMem_RawMalloc(count * sizeof(int32_t)))) return PyErr_NoMemory(), 0;
    for (merges->shift = 63; merges_bytes(merges) < 2 * count * sizeof(uint64_t);) merges->shift--;
    for (;; merges->shift--) {
        if (!(merges->places = mapped(merges_bytes(merges)))) return 0;
        memset(merges->places, 0xFF, merges_bytes(merges));
        for (rank = 0; rank < count; rank++) {
            if (rank_of(merges, ids[rank][0], ids[rank][1]) != NO_RANK)
                return PyErr_SetString(PyExc_ValueError, "it lists a merge twice"), 0;
            if (!is_placed(merges, ((uint64_t)ids[rank][0] << ID_BITS | ids[rank][1]) << RANK_BITS | rank)) break;
            merges->merged_ids[rank] = ids[rank][2];
        }
        if (rank == count) return 1;
        munmap(merges->places, merges_bytes(merges));
    }
}

static void copy(void *table, size_t size, PyObject *given) {
    memcpy(table, PyBytes_AS_STRING(given), Py_MIN(size, (size_t)PyBytes_GET_SIZE(given)));
}

static void free_tables(PyObject *capsule) {
    Tables *tables = PyCapsule_GetPointer(capsule, "tables");
    PyMem_RawFree(tables->chars.rows), PyMem_RawFree(tables->trie.rows), PyMem_RawFree(tables->merges.merged_ids);
    if (tables->merges.places) munmap(tables->merges.places, merges_bytes(&tables->merges));
    if (tables->cache) munmap(tables->cache, sizeof(Cache));
    PyMem_RawFree(tables);
}

/* tables(form, (chars, byte_ids, merges, joins), trie, kinds, order). A Map comes as Rows. */
static PyObject *make_tables(PyObject *module, PyObject *arguments) {
    Form form;
    PyObject *chars, *byte_ids, *merges, *joins, *trie, *kinds, *order;
    if (!PyArg_ParseTuple(arguments, "(iiipp)(SSSS)SSS", &form.cut, &form.lead, &form.most_digits,
                          &form.has_contractions, &form.marks_are_letters, &chars, &byte_ids, &merges, &joins, &trie,
                          &kinds, &order))
        return NULL;
    Tables *tables = PyMem_RawCalloc(1, sizeof(Tables));
    PyObject *capsule = tables ? PyCapsule_New(tables, "tables", free_tables) : PyErr_NoMemory();
    if (!capsule || !fill(&tables->chars, chars) || !fill_merges(&tables->merges, merges) || !fill(&tables->trie, trie) ||
        !(tables->cache = mapped(sizeof(Cache)))) {
        Py_XDECREF(capsule);
        return NULL;
    }
    tables->form = form;
    copy(tables->byte_ids, sizeof tables->byte_ids, byte_ids);
    copy(tables->kinds, CODE_POINTS, kinds), copy(tables->order, CODE_POINTS, order);
    const uint32_t *codes = (const uint32_t *)PyBytes_AS_STRING(joins);
    for (Py_ssize_t pair = 0; pair < PyBytes_GET_SIZE(joins) / 8; pair++) {
        uint32_t bit = join_bit(codes[2 * pair], codes[2 * pair + 1]);
        tables->joins[bit / 8] |= 1 << bit % 8;
    }
    for (int root = 0; root < ROOTS; root++) {
        for (int byte = 0; byte < 256; byte++) {
            if (find(&tables->trie, root, byte)->id == NONE) continue;
            tables->starts_token[root][byte] = 1, tables->starts[root]++, tables->a_start[root] = byte;
        }
    }
    for (int code = 0; code < 128; code++) {
        int32_t id = find(&tables->chars, code, 0)->id;
        tables->ascii_ids[code] = id == NONE ? tables->byte_ids[code] : id;
    }
    return capsule;
}

/* ---- Dividing texts ---- */

/* `count` is that of its ids, with the opening of a text's first stretch and the ending of its last. */
typedef struct { Stretch stretch; int is_first; int64_t count; } Task;

typedef struct {
    const Tables *tables;
    int parse_special;
    PyObject *opening, *ending, *normalize;
    /* A list that keeps the normalized stretches alive. */
    PyObject *normalized;
    Task *tasks;
    size_t count, room, bytes;
} Batch;

static int normalize(Batch *batch, Stretch *stretch) {
    int check = nfc_check(batch->tables, stretch->start, stretch->end);
    if (!check) return 1;
    Py_ssize_t size = stretch->end - stretch->start;
    PyObject *text = PyObject_CallFunction(batch->normalize, "s#i", stretch->start, size, check == DISPUTED);
    int is_kept = text && PyList_Append(batch->normalized, text) == 0;
    Py_XDECREF(text);
    if (!is_kept || !(stretch->start = (Text)PyUnicode_AsUTF8AndSize(text, &size))) return 0;
    stretch->end = stretch->start + size;
    return 1;
}

static int add_text(Batch *batch, PyObject *text) {
    Py_ssize_t size;
    Text at = (Text)PyUnicode_AsUTF8AndSize(text, &size);
    if (!at) return 0;
    /* No text of Latin-1 alone changes under NFC. */
    int may_change = batch->normalize != Py_None && PyUnicode_KIND(text) != PyUnicode_1BYTE_KIND;
    for (Text start = at, end = at + size;;) {
        int is_first = at == start;
        Stretch stretch = next_stretch(batch->tables, RAW_TOKENS, batch->parse_special, &at, end);
        if (may_change && !normalize(batch, &stretch)) return 0;
        if (stretch.end - stretch.start >= INT32_MAX - 1)
            return PyErr_SetString(PyExc_ValueError, "the text is too long"), 0;
        if (batch->count == batch->room) {
            Task *more = PyMem_Realloc(batch->tasks, (batch->room = 2 * batch->room + 64) * sizeof(Task));
            if (!more) return PyErr_NoMemory(), 0;
            batch->tasks = more;
        }
        batch->tasks[batch->count++] = (Task){stretch, is_first, 0};
        batch->bytes += stretch.end - stretch.start;
        if (stretch.token == NONE) return 1;
    }
}

/* ---- Encoding them ---- */

/* The tasks of one thread, and where in the scratch their ids begin. */
typedef struct { const Batch *batch; Task *first, *end; int32_t *start; Work work; pthread_t thread; } Share;

static void put_ids(Work *work, PyObject *ids) {
    size_t count = PyBytes_GET_SIZE(ids) / sizeof(int32_t);
    for (size_t each = 0; each < count; each++) *work->out++ = ((const int32_t *)PyBytes_AS_STRING(ids))[each];
}

static void put_stretch(Work *work, const Batch *batch, const Task *task) {
    Text at = task->stretch.start, end = task->stretch.end, second = at;
    if (at >= end) return;
    int lead = batch->tables->form.lead, is_asked = lead == LEAD_MISSING || (lead == LEAD_FIRST && task->is_first);
    int has_lead = lead == LEAD_EVERY || (is_asked && next_symbol(&second) != ' ');
    for (;;) { /* A form with a lead has no normalized tokens. */
        Stretch inner = next_stretch(batch->tables, NORMALIZED_TOKENS, batch->parse_special, &at, end);
        put_pieces(work, inner.start, inner.end, has_lead);
        if (inner.token == NONE) return;
        *work->out++ = inner.token;
    }
}

static void *put_share(void *given) {
    Share *share = given;
    Work work = {.tables = share->batch->tables, .out = share->start};
    for (Task *task = share->first; task < share->end; task++) {
        int32_t *first = work.out;
        if (task->is_first) put_ids(&work, share->batch->opening);
        put_stretch(&work, share->batch, task);
        if (task->stretch.token == NONE) put_ids(&work, share->batch->ending);
        else *work.out++ = task->stretch.token;
        task->count = work.out - first;
    }
    PyMem_RawFree(work.turns);
    share->work = work;
    return NULL;
}

/* Beside an id for each byte: a lead, an added token, and the ends. */
static size_t most_ids_beside(const Batch *batch) {
    return 2 + (PyBytes_GET_SIZE(batch->opening) + PyBytes_GET_SIZE(batch->ending)) / sizeof(int32_t);
}

/* Each thread writes where it cannot meet the next. One that cannot be started is stood in for. */
static void put_shares(const Batch *batch, Share *shares, int threads, int32_t *scratch) {
    Task *task = batch->tasks, *last = task + batch->count;
    size_t bytes = 0;
    for (int each = 0; each < threads; each++) {
        size_t before = bytes + (task - batch->tasks) * most_ids_beside(batch) + each * IDS_AT_ONCE;
        shares[each] = (Share){.batch = batch, .first = task, .start = scratch + before};
        for (; task < last && bytes <= batch->bytes * (each + 1) / threads; task++)
            bytes += task->stretch.end - task->stretch.start;
        shares[each].end = task;
    }
    int started = 1;
    while (started < threads && !pthread_create(&shares[started].thread, NULL, put_share, shares + started)) started++;
    for (int each = 0; each < threads; each++) {
        if (each && each < started) pthread_join(shares[each].thread, NULL);
        else put_share(shares + each);
    }
}

static PyObject *joined_ids(const Share *shares, int threads) {
    size_t count = 0;
    for (const Share *share = shares; share < shares + threads; share++) {
        if (share->work.out_of_memory) return PyErr_NoMemory();
        count += share->work.out - share->start;
    }
    PyObject *ids = PyBytes_FromStringAndSize(NULL, count * sizeof(int32_t));
    char *out = ids ? PyBytes_AS_STRING(ids) : NULL;
    for (const Share *share = shares; ids && share < shares + threads; share++) {
        size_t size = (share->work.out - share->start) * sizeof(int32_t);
        out = (char *)memcpy(out, share->start, size) + size;
    }
    return ids;
}

static PyObject *bounds_of(const Batch *batch, Py_ssize_t texts) {
    PyObject *bounds = PyBytes_FromStringAndSize(NULL, (texts + 1) * sizeof(int64_t));
    if (!bounds) return NULL;
    int64_t *bound = (int64_t *)PyBytes_AS_STRING(bounds), total = *bound = 0;
    for (const Task *task = batch->tasks; task < batch->tasks + batch->count; task++) {
        total += task->count;
        if (task->stretch.token == NONE) *++bound = total;
    }
    return bounds;
}

/* The ids are copied out of a scratch. Shrinking that would make glibc map fresh pages for every batch. */
static PyObject *encoded(const Batch *batch, Py_ssize_t texts, int threads) {
    threads = Py_MAX(1, Py_MIN(Py_MIN(threads, MOST_THREADS), (int64_t)(batch->bytes / FEWEST_BYTES_A_THREAD)));
    size_t most_ids = batch->bytes + batch->count * most_ids_beside(batch) + threads * IDS_AT_ONCE;
    int32_t *scratch = PyMem_RawMalloc(most_ids * sizeof(int32_t));
    if (!scratch) return PyErr_NoMemory();
    Share shares[MOST_THREADS];
    empty_if_full(batch->tables->cache);
    batch->tables->cache->users++;
    Py_BEGIN_ALLOW_THREADS
    put_shares(batch, shares, threads, scratch);
    Py_END_ALLOW_THREADS
    batch->tables->cache->users--;
    PyObject *ids = joined_ids(shares, threads);
    PyMem_RawFree(scratch);
    return ids ? Py_BuildValue("NN", ids, bounds_of(batch, texts)) : NULL;
}

/* encode(tables, texts, parse_special, opening, ending, normalize, threads) gives the ids and bounds of a FlatIds.
   `texts` is a tuple. `normalize` is None, or gives the NFC of a text, and is told whether that is disputed. */
static PyObject *encode(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *texts, *result = NULL;
    Batch batch = {0};
    int threads;
    if (!PyArg_ParseTuple(arguments, "OO!pSSOi", &capsule, &PyTuple_Type, &texts, &batch.parse_special, &batch.opening,
                          &batch.ending, &batch.normalize, &threads) ||
        !(batch.tables = PyCapsule_GetPointer(capsule, "tables")) || !(batch.normalized = PyList_New(0)))
        return NULL;
    Py_ssize_t count = 0;
    while (count < PyTuple_GET_SIZE(texts) && add_text(&batch, PyTuple_GET_ITEM(texts, count))) count++;
    if (count == PyTuple_GET_SIZE(texts)) result = encoded(&batch, count, threads);
    Py_DECREF(batch.normalized);
    PyMem_Free(batch.tasks);
    return result;
}

static PyMethodDef methods[] = {
    {"tables", make_tables, METH_VARARGS, NULL}, {"encode", encode, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, -1, methods};

PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&definition); }
