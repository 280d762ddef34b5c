/* All that differs between compilers and CPUs. The rest of the kernel is ISO C11 with intrinsics. */
#ifndef ROLLOUTSTORE_MACHINE_H
#define ROLLOUTSTORE_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if SIZE_MAX != UINT64_MAX || (defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
#error "the kernel needs a 64-bit little-endian machine"
#endif

#ifdef _WIN32
#include <intrin.h>
#endif

#if defined(__GNUC__) || defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define TARGET(features) __attribute__((target(features)))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#else
#define INLINE static __forceinline
#define TARGET(features) /* MSVC allows any intrinsic anywhere */
#define LIKELY(condition) (condition)
#define UNLIKELY(condition) (condition)
#endif

/* VECTORS marks the functions that may run only while use_vectors is set. */
#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#define HAVE_AVX2 1
#define VECTORS TARGET("avx2,f16c,sse4.2")
#define VECTOR_NAME "avx2"
#elif defined(__aarch64__) || defined(_M_ARM64)
#include <arm_neon.h>
#define HAVE_NEON 1
#define VECTORS
#define VECTOR_NAME "neon"
#else
#define VECTORS
#define VECTOR_NAME "portable"
#endif

/* machine.c */
extern bool use_vectors;
bool has_vectors(void);
void advise_needed(const uint8_t *start, size_t size);

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t larger(size_t a, size_t b) { return a > b ? a : b; }

/* As floor, which is a call on older CPUs. */
INLINE int64_t round_down(double value) { return (int64_t)value - (value < (double)(int64_t)value); }

INLINE uint32_t load32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE uint64_t load64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE void store32(uint8_t *at, uint32_t value) { memcpy(at, &value, sizeof value); }
INLINE void store64(uint8_t *at, uint64_t value) { memcpy(at, &value, sizeof value); }

/* Both read all 32 bytes before they write any. */
typedef void Copy32(uint8_t *to, const uint8_t *from);

static inline void copy32_portable(uint8_t *to, const uint8_t *from) {
    uint8_t low[16], high[16];
    memcpy(low, from, 16);
    memcpy(high, from + 16, 16);
    memcpy(to, low, 16);
    memcpy(to + 16, high, 16);
}

VECTORS static inline void copy32_vector(uint8_t *to, const uint8_t *from) {
#if defined(HAVE_AVX2)
    _mm256_storeu_si256((__m256i *)to, _mm256_loadu_si256((const __m256i *)from));
#elif defined(HAVE_NEON)
    vst1q_u8_x2(to, vld1q_u8_x2(from));
#else
    copy32_portable(to, from);
#endif
}

/* Any address will do: a prefetch never faults. */
INLINE void prefetch(uintptr_t address) {
#if defined(HAVE_AVX2)
    _mm_prefetch((const char *)address, _MM_HINT_T0);
#elif defined(_WIN32)
    __prefetch((const void *)address);
#else
    __builtin_prefetch((const void *)address);
#endif
}

/* The place of the lowest bit that is set. There must be one. */
INLINE unsigned lowest_bit(uint64_t value) {
#ifdef _WIN32
    unsigned long place;
    _BitScanForward64(&place, value);
    return place;
#else
    return (unsigned)__builtin_ctzll(value);
#endif
}

/* How many bits it takes to write `value`. */
INLINE unsigned bit_length(uint64_t value) {
#ifdef _WIN32
    unsigned long place;
    return _BitScanReverse64(&place, value) ? place + 1 : 0;
#else
    return value ? 64 - (unsigned)__builtin_clzll(value) : 0;
#endif
}

#endif
