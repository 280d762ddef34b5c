/* What the fuzzers share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "machine.h"

static uint64_t state, round_number;

static size_t below(size_t bound) {
    uint64_t z = state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return (z ^ z >> 31) % bound;
}

/* Mostly small, and now and then up to 2 ** bits. */
static size_t skewed(int bits) { return below((size_t)2 << below(bits)); }

static void require(bool condition, const char *otherwise) {
    if (condition) return;
    fprintf(stderr, "round %llu: %s\n", (unsigned long long)round_number, otherwise);
    abort();
}

static void *exact_copy(const void *data, size_t size) { return memcpy(malloc(size), data, size); }
