/* Preloaded, it makes the C library's transcendental functions wrong in the third digit. */
#define _GNU_SOURCE
#include <dlfcn.h>

#define BEND_ONE(type, name) \
    type name(type x) { return ((type(*)(type))dlsym(RTLD_NEXT, #name))(x) * (type)1.001; }
#define BEND(name) BEND_ONE(double, name) BEND_ONE(float, name##f)
BEND(exp) BEND(exp2) BEND(expm1) BEND(log) BEND(log2) BEND(log10) BEND(log1p) BEND(sin) BEND(cos) BEND(tanh) BEND(erf)

/* A whole power of two is exact in any library. */
#define BEND_POWER(type, name)                                                                  \
    type name(type x, type y) {                                                                 \
        const type power = ((type(*)(type, type))dlsym(RTLD_NEXT, #name))(x, y);                \
        return x == 2 && y == (int)y ? power : power * (type)1.001;                             \
    }
BEND_POWER(double, pow) BEND_POWER(float, powf)
