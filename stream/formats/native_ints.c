/* Integers as JSON text, without the GIL. Where no compiler built this, json_ints.py gives the same text. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "digits are laid out for a little-endian machine"
#endif

/* That of "-2147483648,". */
#define MOST_BYTES 12

/* The four digits of each number below 10,000, one in each byte, with the first in the lowest. */
static uint32_t digits[10000];

static inline char *put(char *at, int32_t value) {
    if ((uint32_t)value < 100000000) {
        /* No branch on the length, which a processor cannot predict for token ids. */
        uint64_t word = digits[value / 10000] | (uint64_t)digits[value % 10000] << 32;
        int zeros = __builtin_ctzll(word | 1ULL << 56) / 8;
        word = (word | 0x3030303030303030) >> 8 * zeros;
        memcpy(at, &word, 8);
        at += 8 - zeros;
    } else if (value == -100) {
        memcpy(at, "-100", 4);
        at += 4;
    } else {
        at += snprintf(at, MOST_BYTES, "%d", (int)value);
    }
    *at = ',';
    return at + 1;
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

static PyMethodDef methods[] = {{"encode", encode, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native_ints", NULL, -1, methods};

PyMODINIT_FUNC PyInit_native_ints(void) {
    for (uint32_t n = 0; n < 10000; n++) digits[n] = n / 1000 | n / 100 % 10 << 8 | n / 10 % 10 << 16 | n % 10 << 24;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, MOST_BYTES) < 0) Py_CLEAR(module);
    return module;
}
