/* Integers to JSON text and back, without the GIL. Where no compiler built this, Python gives the same results. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "digits are laid out for a little-endian machine"
#endif

/* That of "-2147483648,". */
#define MOST_BYTES 12

/* The numbers from -100 up that have their text in a table. Ids of most vocabularies are among them. */
#define LEAST_TABLED (-100)
#define TABLED (1 << 18)

/* A number's text and its comma, and in the last byte their length. 0 until the number is first met. */
static _Atomic uint64_t texts[TABLED];

static char *put_untabled(char *at, int32_t value) {
    char digits[10], *last = digits;
    if (value < 0) *at++ = '-';
    uint32_t rest = value < 0 ? -(uint32_t)value : (uint32_t)value;
    do *last++ = '0' + rest % 10; while (rest /= 10);
    while (last > digits) *at++ = *--last;
    *at = ',';
    return at + 1;
}

static inline char *put(char *at, int32_t value) {
    const uint32_t place = (uint32_t)value - LEAST_TABLED;
    if (place >= TABLED) return put_untabled(at, value);
    uint64_t text = atomic_load_explicit(texts + place, memory_order_relaxed);
    if (!text) {
        char spelled[MOST_BYTES] = {0};
        spelled[7] = put_untabled(spelled, value) - spelled;
        memcpy(&text, spelled, 8);
        atomic_store_explicit(texts + place, text, memory_order_relaxed);
    }
    memcpy(at, &text, 8); /* No branch on the length, which a processor cannot predict for token ids. */
    return at + (text >> 56);
}

/* Writes each int32 of `values` and a comma into `text`. Each int64 of `bounds` is the index of a value, or their
   number, and becomes the offset of its text. */
static PyObject *encode(PyObject *module, PyObject *arguments) {
    Py_buffer values, bounds, text;
    if (!PyArg_ParseTuple(arguments, "y*w*w*", &values, &bounds, &text)) return NULL;
    const int32_t *numbers = values.buf;
    int64_t *edges = bounds.buf, count = values.len / 4, next = 0;
    int fits = text.len >= count * MOST_BYTES;
    Py_BEGIN_ALLOW_THREADS
    char *at = text.buf;
    for (Py_ssize_t row = 0; fits && row < bounds.len / 8; row++) {
        const int64_t end = edges[row];
        fits = next <= end && end <= count;
        for (; fits && next < end; next++) at = put(at, numbers[next]);
        edges[row] = at - (char *)text.buf;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&bounds);
    PyBuffer_Release(&text);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the bounds or the text do not fit the values");
}

/* Eight bytes of text, with zeros for any past its end. */
static inline uint64_t word_at(const char *at, const char *end) {
    uint64_t word = 0;
    if (end - at >= 8) memcpy(&word, at, 8);
    else while (end > at) word = word << 8 | (uint8_t)*--end;
    return word;
}

/* Reads numbers and the commas between them, through a "]", and gives the place after that. NULL at anything but -100
   and numbers of up to seven digits that are spelled as `put` spells them. */
static inline const char *take(const char *at, const char *end, int32_t **numbers) {
    for (;;) {
        const uint64_t word = word_at(at, end);
        /* Digits become their values. The top bit of a byte of `others` says that it is no digit. */
        uint64_t value = word ^ 0x3030303030303030;
        const uint64_t others = ((value + 0x7676767676767676) | value) & 0x8080808080808080;
        int length = others ? __builtin_ctzll(others) / 8 : 0;
        if (length && (word & 0xF0FF) != 0x3030) { /* JSON allows no leading zero. */
            /* Each step joins neighbours: digits into pairs, those into fours, and those into the number. */
            value <<= 64 - 8 * length;
            value = value * (10 << 8 | 1) >> 8 & 0x00FF00FF00FF00FF;
            value = value * (100 << 16 | 1) >> 16 & 0x0000FFFF0000FFFF;
            *(*numbers)++ = value * (10000ULL << 32 | 1) >> 32;
        } else if (!memcmp(&word, "-100", length = 4)) {
            *(*numbers)++ = -100;
        } else {
            return NULL;
        }
        const char next = word >> 8 * length;
        if (next != ',') return next == ']' ? at + length + 1 : NULL;
        at += length + 1;
    }
}

/* At each int64 of `places`, `text` should have `opening` and then a list that `take` reads. Its numbers go to `values`
   as int32, the count so far to the same int64 of `counts`, and the place moves past it. Gives whether all were so. */
static PyObject *decode(PyObject *module, PyObject *arguments) {
    Py_buffer text, opening, places, values, counts;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*w*", &text, &opening, &places, &values, &counts)) return NULL;
    const char *const start = text.buf, *at = start;
    int64_t *offsets = places.buf;
    int32_t *numbers = values.buf;
    /* No byte is read twice, and each number but the last takes two or more. */
    const int fits = values.len / 4 > text.len / 2 && counts.len >= places.len;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; fits && at && row < places.len / 8; row++) {
        const int64_t first = offsets[row];
        const int opens =
            at - start <= first && first <= text.len - opening.len && !memcmp(start + first, opening.buf, opening.len);
        at = opens ? take(start + first + opening.len, start + text.len, &numbers) : NULL;
        if (at) offsets[row] = at - start;
        ((int64_t *)counts.buf)[row] = numbers - (int32_t *)values.buf;
    }
    Py_END_ALLOW_THREADS
    Py_buffer *held[] = {&text, &opening, &places, &values, &counts};
    for (int each = 0; each < 5; each++) PyBuffer_Release(held[each]);
    return fits ? PyBool_FromLong(at != NULL) : PyErr_Format(PyExc_ValueError, "the values or the counts do not fit");
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_VARARGS, NULL}, {"decode", decode, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native_ints", NULL, -1, methods};

PyMODINIT_FUNC PyInit_native_ints(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, MOST_BYTES) < 0) Py_CLEAR(module);
    return module;
}
