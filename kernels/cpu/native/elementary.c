/* The functions of elementary.h for kernels/elementary.py. Each replaces an array's values. */
#include "elementary.h"

#define EXPORT(name, result)                                           \
    void name(double *values, int64_t count) {                         \
        for (double *x = values; x < values + count; x++) *x = result; \
    }

EXPORT(tk_exp, own_exp(*x))
EXPORT(tk_log, own_log(*x))
EXPORT(tk_sin, own_sincos(*x).sin)
EXPORT(tk_cos, own_sincos(*x).cos)
