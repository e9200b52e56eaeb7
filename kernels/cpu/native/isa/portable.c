/* Any little-endian CPU, in the vectors that the compiler finds for it. */
#include <math.h>

int tk_supports_portable(void) { return 1; }

#define LANES 4
#define WIDE_ZERO 0
#define RUN_PLAN tk_run_portable
#ifndef UNROLL
#define UNROLL ROLLED /* a fallback is not worth a long build */
#endif
#include "vector_types.h"

#define keep(vector) (void)(vector)

/* Without a fused multiply-add the bits differ from other CPUs', and emulating one would be too slow. */
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
int tk_portable_fuses(void) { return 1; }

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return (Floats){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3])};
}
#elif defined(__x86_64__)
int tk_portable_fuses(void) { return __builtin_cpu_supports("fma") != 0; }

/* One build serves CPUs with and without it. `volatile` keeps the instruction behind the test. */
INLINE Floats fused(Floats a, Floats b, Floats c) {
    if (!__builtin_cpu_supports("fma")) return a * b + c;
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}
#else
int tk_portable_fuses(void) { return 0; }

INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Words blend(Ints mask, Words yes, Words no) { return ((Words)mask & yes) | (~(Words)mask & no); }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)blend(a > b, (Words)a, (Words)b); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)blend(a < b, (Words)a, (Words)b); }

INLINE Words load_bytes(const uint8_t *from) { return (Words){from[0], from[1], from[2], from[3]}; }

INLINE Words load_shorts(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, Words);
}

INLINE Floats load_halves(const void *from) {
    Words bits = load_shorts(from), magnitude = bits & 0x7FFF;
    Words rebias = blend((Ints)magnitude >= 0x7C00, (Words){0} + 224, (Words){0} + 112); /* infinities stay so */
    Words normal = (magnitude << 13) + (rebias << 23);
    Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
    return (Floats)(blend((Ints)magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}

/* Rounds to nearest even. Callers clamp to float16's range first. */
INLINE void store_halves(void *to, Floats x) {
    Words magnitude = (Words)x & 0x7FFFFFFF;
    Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)magnitude + 0.5f) & 0x7FF; /* the sum's last bit is worth 2^-24 */
    Words bits = blend(x != x, (Words){0} + 0x7E00, blend((Floats)magnitude < 0x1p-14f, subnormal, normal));
    Halves halves = __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), Halves);
    memcpy(to, &halves, sizeof halves);
}

static Words look_up(const uint8_t table[16], Words indexes) {
    uint8_t *bytes = (uint8_t *)&indexes;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
    return indexes;
}

INLINE Words gather(const uint32_t *table, const uint16_t *indexes) {
    return (Words){table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

INLINE UnsignedShorts high_product(UnsignedShorts a, UnsignedShorts b) {
    const Words x = (Words)a, y = (Words)b;
    return (UnsignedShorts)((x & 0xFFFF) * (y & 0xFFFF) >> 16 | ((x >> 16) * (y >> 16) & 0xFFFF0000));
}

INLINE Shorts low_bytes(Words x) { return (Shorts)((UnsignedShorts)x << 8) >> 8; }

#define PARTIAL_BITS 16
INLINE Ints dot_bytes(Ints partial, Words codes, Words quad) {
    return (Ints)((Shorts)partial + low_bytes(codes) * low_bytes(quad) + ((Shorts)codes >> 8) * ((Shorts)quad >> 8));
}

INLINE Ints widen(Ints partial) { return ((Ints)((Words)partial << 16) >> 16) + (partial >> 16); }

#include "../ops/run.h"
