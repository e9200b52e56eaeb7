/* Which x86-64 instruction sets may be used. The CPU must have the instructions, and the operating system must save
   their registers, as XCR0 tells. */
#pragma once
#include <cpuid.h>
#include <stdint.h>

/* Named for CPUID's leaf, subleaf and register. What the CPU does not report is 0. */
typedef struct { uint32_t leaf_1_ecx, leaf_7_ebx, leaf_7_ecx, leaf_7_1_eax, xcr0; } Features;

enum { HAS_FMA = 1 << 12, HAS_OSXSAVE = 1 << 27, HAS_AVX = 1 << 28, HAS_F16C = 1 << 29 }; /* leaf 1, ECX */
enum { HAS_AVX2 = 1 << 5, HAS_AVX512F = 1 << 16, HAS_AVX512DQ = 1 << 17, HAS_AVX512BW = 1 << 30 }; /* leaf 7, EBX */
#define HAS_AVX512VL (1u << 31)
enum { HAS_AVX512_VNNI = 1 << 11 }; /* leaf 7, ECX */
enum { HAS_AVX_VNNI = 1 << 4 };     /* leaf 7, subleaf 1, EAX */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xE0 };

static inline Features read_features(void) {
    Features f = {0};
    uint32_t last_subleaf = 0, unused;
    __get_cpuid(1, &unused, &unused, &f.leaf_1_ecx, &unused);
    __get_cpuid_count(7, 0, &last_subleaf, &f.leaf_7_ebx, &f.leaf_7_ecx, &unused);
    if (last_subleaf) __get_cpuid_count(7, 1, &f.leaf_7_1_eax, &unused, &unused, &unused);
    if (f.leaf_1_ecx & HAS_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(f.xcr0), "=d"(unused) : "c"(0));
    return f;
}

static inline int is_amd(void) {
    uint32_t vendor = 0, unused;
    __get_cpuid(0, &unused, &vendor, &unused, &unused);
    return vendor == signature_AMD_ebx;
}

enum { ZEN_3 = 0x19 }; /* AMD's family */

static inline int family(void) {
    uint32_t signature = 0, unused;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    return (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
}

static inline int has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static inline int runs_avx2(Features f) {
    return has_all(f.xcr0, SAVES_YMM) && has_all(f.leaf_1_ecx, HAS_AVX | HAS_FMA | HAS_F16C) &&
           has_all(f.leaf_7_ebx, HAS_AVX2);
}

static inline int runs_avx_vnni(Features f) { return runs_avx2(f) && has_all(f.leaf_7_1_eax, HAS_AVX_VNNI); }

static inline int runs_avx512_vnni(Features f) {
    return runs_avx2(f) && has_all(f.xcr0, SAVES_ZMM) && has_all(f.leaf_7_ecx, HAS_AVX512_VNNI) &&
           has_all(f.leaf_7_ebx, HAS_AVX512F | HAS_AVX512DQ | HAS_AVX512BW | HAS_AVX512VL);
}
