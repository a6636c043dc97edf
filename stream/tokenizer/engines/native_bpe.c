/* SentencePiece-style BPE, without the GIL. builtin_tables.py makes its tables, and says why it is exact.

   A text is divided by its added tokens into stretches. A stretch is cut into pieces wherever no merge could join two
   characters. A piece is merged only if a cache does not have its ids. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define METASPACE 0x2581
#define NONE (-1)
#define JOIN_BITS (1 << 20)
#define CACHE_SLOTS (1 << 17)
#define KEY_BYTES 32
#define CACHED_IDS 7
/* In the trie, the edge from the node at which a token ends. */
#define TOKEN_END 256

enum { SPECIAL = 1, LSTRIP = 2, RSTRIP = 4 };
/* Which stretches get a space before them. The last two add none to one that begins with a space. */
enum { LEAD_NONE, LEAD_EVERY, LEAD_MISSING, LEAD_FIRST };

typedef const uint8_t *Text;

/* ---- Tables, which never change once they are made ---- */

typedef struct { int32_t left, right, id, extra; } Row;
typedef struct { Row *rows; int shift; } Map;

typedef struct {
    Map chars;  /* (character, 0): its id. A space stands for the metaspace. */
    Map merges; /* (id, id): the id that they become, and its rank. */
    Map trie;   /* (node, byte): the next node. (node, TOKEN_END): an added token's id and flags. */
    int32_t byte_ids[256], ascii_ids[128];
    uint8_t starts_token[256], joins[JOIN_BITS / 8];
    int lead;
} Tables;

/* The row of this key, or else the free one where it would go, whose id is NONE. */
static inline Row *find(const Map *map, int32_t left, int32_t right) {
    uint64_t place = ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15 >> map->shift;
    for (;; place = (place + 1) & UINT64_MAX >> map->shift) {
        Row *row = map->rows + place;
        if ((row->left == left && row->right == right) || row->id == NONE) return row;
    }
}

static int fill(Map *map, const Py_buffer *given) {
    size_t count = given->len / sizeof(Row), size = 2;
    for (map->shift = 63; size < 2 * count; size *= 2) map->shift--;
    if (!(map->rows = PyMem_RawMalloc(size * sizeof(Row)))) return PyErr_NoMemory(), 0;
    memset(map->rows, 0xFF, size * sizeof(Row));
    for (const Row *row = given->buf; count--; row++) {
        Row *place = find(map, row->left, row->right);
        if (place->id != NONE) return PyErr_SetString(PyExc_ValueError, "it lists a merge twice"), 0;
        *place = *row;
    }
    return 1;
}

/* Several pairs share a bit, which costs a cut that could have been made, and changes no id. */
static inline uint32_t join_bit(uint32_t before, uint32_t after) { return (before * 1031 + after) % JOIN_BITS; }

/* ---- Characters, of valid UTF-8 ---- */

static inline uint32_t next_char(Text *at) {
    uint32_t code = *(*at)++;
    if (code < 0x80) return code;
    int more = code < 0xE0 ? 1 : code < 0xF0 ? 2 : 3;
    for (code &= 0x3F >> more; more--;) code = code << 6 | (*(*at)++ & 0x3F);
    return code;
}

static inline uint32_t next_symbol(Text *at) {
    uint32_t code = next_char(at);
    return code == METASPACE ? ' ' : code;
}

/* Unicode's White_Space, to which Python adds four controls. */
static int is_whitespace(uint32_t code) { return Py_UNICODE_ISSPACE(code) && (code < 0x1C || code > 0x1F); }

static Text after_whitespace(Text at, Text end) {
    for (Text next = at; next < end && is_whitespace(next_char(&next));) at = next;
    return at;
}

static Text before_whitespace(Text start, Text at) {
    for (Text last = at; last > start; at = last) {
        while ((*--last & 0xC0) == 0x80) {}
        if (after_whitespace(last, at) < at) break;
    }
    return at;
}

/* ---- Merging ---- */

/* `rank` and `merged` are those of the merge with the next symbol. */
typedef struct { int32_t id, previous, next, rank, merged; } Symbol;
/* The key is the piece's bytes, then zeros, and last its size and whether a space leads it. */
typedef struct { uint64_t key[KEY_BYTES / 8]; int32_t ids[CACHED_IDS], count; } Slot;

typedef struct {
    const Tables *tables;
    Slot *cache;
    int32_t *out;
    /* The heap holds each merge that was possible at some time, as its rank and then its place. */
    uint64_t *heap;
    Symbol *symbols;
    size_t room, waiting;
    int out_of_memory;
} Work;

static inline void offer(Work *work, int32_t place) {
    Symbol *symbol = work->symbols + place;
    symbol->rank = NONE;
    if (symbol->next == NONE) return;
    const Row *merge = find(&work->tables->merges, symbol->id, work->symbols[symbol->next].id);
    if (merge->id == NONE) return;
    symbol->rank = merge->extra, symbol->merged = merge->id;
    uint64_t item = (uint64_t)merge->extra << 32 | place, *heap = work->heap;
    size_t at = work->waiting++;
    for (; at && heap[(at - 1) / 2] > item; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = item;
}

static inline uint64_t take_least(Work *work) {
    uint64_t *heap = work->heap, least = heap[0], item = heap[--work->waiting];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < work->waiting; at = child) {
        child += heap[child + 1] < heap[child]; /* Just past the end there is still `item`, which stops the loop. */
        if (item <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = item;
    return least;
}

static int make_room(Work *work, size_t symbols) {
    if (symbols <= work->room) return 1;
    PyMem_RawFree(work->heap);
    /* A merge takes one item off the heap and puts at most two on. */
    work->heap = PyMem_RawMalloc(symbols * (2 * sizeof(uint64_t) + sizeof(Symbol)));
    work->room = work->heap ? symbols : 0;
    work->symbols = work->heap ? (Symbol *)(work->heap + 2 * symbols) : NULL;
    work->out_of_memory |= !work->heap;
    return work->heap != NULL;
}

/* As in `tokenizers`: of all neighbours that can merge, those of the lowest rank do, and of those the leftmost. */
static void put_merged(Work *work, Text at, Text end, int has_lead) {
    if (!make_room(work, end - at + 1)) return;
    const Tables *tables = work->tables;
    Symbol *symbols = work->symbols;
    int32_t count = 0;
    if (has_lead) symbols[count++].id = tables->ascii_ids[' '];
    while (at < end) {
        Text start = at;
        uint32_t code = next_symbol(&at);
        int32_t id = code < 128 ? tables->ascii_ids[code] : find(&tables->chars, code, 0)->id;
        if (id != NONE) symbols[count++].id = id;
        else while (start < at) symbols[count++].id = tables->byte_ids[*start++];
    }
    for (int32_t place = 0; place < count; place++) {
        symbols[place].previous = place - 1, symbols[place].next = place + 1 < count ? place + 1 : NONE;
        offer(work, place);
    }
    while (work->waiting) {
        uint64_t item = take_least(work);
        int32_t place = (uint32_t)item;
        Symbol *left = symbols + place;
        if (left->rank != (int32_t)(item >> 32)) continue;
        Symbol *right = symbols + left->next;
        left->id = left->merged, left->next = right->next, right->rank = NONE;
        if (left->next != NONE) symbols[left->next].previous = place;
        offer(work, place);
        if (left->previous != NONE) offer(work, left->previous);
    }
    for (int32_t place = 0; place != NONE; place = symbols[place].next) *work->out++ = symbols[place].id;
}

/* ---- Pieces, stretches and texts ---- */

/* Its first half is ones, so a window into it masks the start of a key. */
static uint8_t key_mask[2 * KEY_BYTES];

/* Bytes can be read up to `limit`. */
static inline void put_piece(Work *work, Text start, Text end, Text limit, int has_lead) {
    size_t size = end - start;
    if (size == 1 && !has_lead) {
        *work->out++ = work->tables->ascii_ids[*start];
        return;
    }
    if (size >= KEY_BYTES) {
        put_merged(work, start, end, has_lead);
        return;
    }
    /* Copies of a fixed size have no branch on the length, which a processor cannot predict. */
    uint64_t key[4], mask[4];
    uint8_t padded[KEY_BYTES];
    memcpy(key, limit - start >= KEY_BYTES ? start : memcpy(memset(padded, 0, KEY_BYTES), start, size), KEY_BYTES);
    memcpy(mask, key_mask + KEY_BYTES - size, KEY_BYTES);
    uint64_t hash = 0, differs = 0;
    for (int word = 0; word < 4; word++) key[word] &= mask[word];
    key[3] |= (uint64_t)(2 * size + has_lead) << (PY_LITTLE_ENDIAN ? 56 : 0);
    for (int word = 0; word < 4; word++) hash = (hash ^ hash >> 32 ^ key[word]) * 0x9E3779B97F4A7C15;
    Slot *slot = work->cache + hash / (UINT64_MAX / CACHE_SLOTS + 1);
    for (int word = 0; word < 4; word++) differs |= key[word] ^ slot->key[word];
    int32_t *first = work->out;
    if (!differs) {
        memcpy(first, slot->ids, sizeof slot->ids);
        work->out += slot->count;
        return;
    }
    put_merged(work, start, end, has_lead);
    if (work->out - first > CACHED_IDS || work->out_of_memory) return;
    memcpy(slot->key, key, KEY_BYTES);
    memcpy(slot->ids, first, sizeof slot->ids);
    slot->count = work->out - first;
}

static void put_stretch(Work *work, Text start, Text end, int is_first) {
    if (start >= end) return;
    const Tables *tables = work->tables;
    Text at = start;
    uint32_t before = next_symbol(&at);
    int is_asked = tables->lead == LEAD_MISSING || (tables->lead == LEAD_FIRST && is_first);
    int has_lead = tables->lead == LEAD_EVERY || (is_asked && before != ' ');
    while (at < end) {
        Text cut = at;
        uint32_t after = next_symbol(&at), bit = join_bit(before, after);
        before = after;
        if (tables->joins[bit / 8] >> bit % 8 & 1) continue;
        put_piece(work, start, cut, end, has_lead);
        start = cut, has_lead = 0;
    }
    put_piece(work, start, end, end, has_lead);
}

/* The longest added token at `*at`, which is moved past it. Without one, `*at` moves on by a byte. */
static const Row *next_token(const Map *trie, Text *at, Text end) {
    const Row *token = NULL, *found;
    Text next = (*at)++;
    for (int32_t node = 0; next < end && (node = find(trie, node, *next++)->id) != NONE;) {
        if ((found = find(trie, node, TOKEN_END))->id != NONE) token = found, *at = next;
    }
    return token;
}

static void put_text(Work *work, Text text, Text end, int parse_special) {
    Text done = text;
    for (Text at = text; at < end;) {
        if (!work->tables->starts_token[*at]) {
            at++;
            continue;
        }
        Text start = at;
        const Row *token = next_token(&work->tables->trie, &at, end);
        if (!token || (token->extra & SPECIAL && !parse_special)) continue;
        put_stretch(work, done, token->extra & LSTRIP ? before_whitespace(done, start) : start, done == text);
        *work->out++ = token->id;
        done = at = token->extra & RSTRIP ? after_whitespace(at, end) : at;
    }
    put_stretch(work, done, end, done == text);
}

/* ---- The module ---- */

static void free_tables(PyObject *capsule) {
    Tables *tables = PyCapsule_GetPointer(capsule, "tables");
    PyMem_RawFree(tables->chars.rows), PyMem_RawFree(tables->merges.rows), PyMem_RawFree(tables->trie.rows);
    PyMem_RawFree(tables);
}

/* tables(chars, byte_ids, merges, joins, trie, lead). The maps come as Rows, and `joins` as pairs of characters. */
static PyObject *make_tables(PyObject *module, PyObject *arguments) {
    Py_buffer chars, byte_ids, merges, joins, trie;
    int lead;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*y*i", &chars, &byte_ids, &merges, &joins, &trie, &lead)) return NULL;
    Tables *tables = PyMem_RawCalloc(1, sizeof(Tables));
    PyObject *capsule = tables ? PyCapsule_New(tables, "tables", free_tables) : PyErr_NoMemory();
    if (capsule && fill(&tables->chars, &chars) && fill(&tables->merges, &merges) && fill(&tables->trie, &trie)) {
        const uint32_t *codes = joins.buf;
        for (Py_ssize_t pair = 0; pair < joins.len / 8; pair++) {
            uint32_t bit = join_bit(codes[2 * pair], codes[2 * pair + 1]);
            tables->joins[bit / 8] |= 1 << bit % 8;
        }
        memcpy(tables->byte_ids, byte_ids.buf, Py_MIN((size_t)byte_ids.len, sizeof tables->byte_ids));
        for (int byte = 0; byte < 256; byte++) tables->starts_token[byte] = find(&tables->trie, 0, byte)->id != NONE;
        for (int code = 0; code < 128; code++) {
            int32_t id = find(&tables->chars, code, 0)->id;
            tables->ascii_ids[code] = id == NONE ? tables->byte_ids[code] : id;
        }
        tables->lead = lead;
    } else {
        Py_CLEAR(capsule);
    }
    PyBuffer_Release(&chars), PyBuffer_Release(&byte_ids), PyBuffer_Release(&merges);
    PyBuffer_Release(&joins), PyBuffer_Release(&trie);
    return capsule;
}

static void put_ids(Work *work, PyObject *ids) {
    size_t count = PyBytes_GET_SIZE(ids) / sizeof(int32_t);
    memcpy(work->out, PyBytes_AS_STRING(ids), count * sizeof(int32_t));
    work->out += count;
}

/* encode(tables, cache, texts, parse_special, opening, ending) gives all ids as int32, and each text's count as int64.
   `texts` is a tuple. A cache begins as CACHE_BYTES zeros, and serves one set of tables and one thread at a time. */
static PyObject *encode(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *texts, *opening, *ending, *ids = NULL, *counts = NULL;
    Py_buffer cache;
    int parse_special;
    if (!PyArg_ParseTuple(arguments, "Ow*O!pSS", &capsule, &cache, &PyTuple_Type, &texts, &parse_special, &opening, &ending))
        return NULL;
    Work work = {.tables = PyCapsule_GetPointer(capsule, "tables"), .cache = cache.buf};
    Py_ssize_t count = PyTuple_GET_SIZE(texts), most_ids = CACHED_IDS;
    most_ids += count * (PyBytes_GET_SIZE(opening) + PyBytes_GET_SIZE(ending)) / sizeof(int32_t);
    struct { const char *start; Py_ssize_t size; } *utf8 = PyMem_Calloc(count + 1, sizeof *utf8);
    if (!utf8) PyErr_NoMemory();
    if (cache.len != CACHE_SLOTS * sizeof(Slot)) PyErr_SetString(PyExc_ValueError, "the cache has the wrong size");
    for (Py_ssize_t each = 0; each < count && !PyErr_Occurred(); each++) {
        utf8[each].start = PyUnicode_AsUTF8AndSize(PyTuple_GET_ITEM(texts, each), &utf8[each].size);
        if (utf8[each].size >= INT32_MAX) PyErr_SetString(PyExc_ValueError, "the text is too long");
        /* An id for each byte, and a lead for each stretch, of which two have a token between them. */
        most_ids += utf8[each].size + (utf8[each].size + 1) / 2;
    }
    if (!PyErr_Occurred() && (ids = PyBytes_FromStringAndSize(NULL, most_ids * sizeof(int32_t))) &&
        (counts = PyBytes_FromStringAndSize(NULL, count * sizeof(int64_t)))) {
        int64_t *each_count = (int64_t *)PyBytes_AS_STRING(counts);
        work.out = (int32_t *)PyBytes_AS_STRING(ids);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t each = 0; each < count; each++) {
            int32_t *first = work.out;
            put_ids(&work, opening);
            put_text(&work, (Text)utf8[each].start, (Text)utf8[each].start + utf8[each].size, parse_special);
            put_ids(&work, ending);
            each_count[each] = work.out - first;
        }
        Py_END_ALLOW_THREADS
        if (work.out_of_memory) PyErr_NoMemory();
        else _PyBytes_Resize(&ids, (char *)work.out - PyBytes_AS_STRING(ids));
    }
    PyObject *result = PyErr_Occurred() ? NULL : PyTuple_Pack(2, ids, counts);
    Py_XDECREF(ids);
    Py_XDECREF(counts);
    PyMem_RawFree(work.heap), PyMem_Free(utf8), PyBuffer_Release(&cache);
    return result;
}

static PyMethodDef methods[] = {
    {"tables", make_tables, METH_VARARGS, NULL}, {"encode", encode, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native_bpe", NULL, -1, methods};

PyMODINIT_FUNC PyInit_native_bpe(void) {
    memset(key_mask, 0xFF, KEY_BYTES);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "CACHE_BYTES", CACHE_SLOTS * sizeof(Slot)) < 0) Py_CLEAR(module);
    return module;
}
