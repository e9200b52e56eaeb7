/* 64-bit Arm with the dot-product instructions. */
#if defined(__aarch64__)
#include "target.h"

#if defined(__linux__)
#include <sys/auxv.h>
int tk_supports_neon(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__ARM_FEATURE_DOTPROD)
int tk_supports_neon(void) { return 1; }
#else
int tk_supports_neon(void) { return 0; }
#endif

/* Older versions of clang declare the dot products only if every function of the file may use them. */
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
#define __ARM_FEATURE_DOTPROD 1
#endif
#include <arm_neon.h>

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define LANES 4
#define WIDE_ZERO 0
#define RUN_PLAN tk_run_neon
#include "vector_types.h"

#define keep(vector) __asm__("" : "+w"(vector))

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

/* Not vmaxq_f32 and vminq_f32, which treat NaN and the two zeros in another way. */
INLINE Floats maximum(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

INLINE Floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void store_halves(void *to, Floats x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x))); }
INLINE Words load_shorts(const void *from) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

INLINE Words load_bytes(const uint8_t *from) {
    uint32_t bytes;
    memcpy(&bytes, from, 4);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE Words look_up(const uint8_t table[16], Words indexes) {
    return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
}

INLINE Words gather(const uint32_t *table, const uint16_t *indexes) {
    return (Words){table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

INLINE UnsignedShorts high_product(UnsignedShorts a, UnsignedShorts b) {
    return vuzp2q_u16((uint16x8_t)vmull_u16(vget_low_u16(a), vget_low_u16(b)), (uint16x8_t)vmull_high_u16(a, b));
}

#define PARTIAL_BITS 32
INLINE Ints dot_bytes(Ints partial, Words codes, Words quad) {
    return vdotq_s32(partial, (int8x16_t)codes, (int8x16_t)quad);
}

INLINE Ints widen(Ints partial) { return partial; }

#include "../ops/run.h"
END_TARGET
#endif
