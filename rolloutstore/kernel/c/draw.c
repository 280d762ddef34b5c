/* Index arithmetic for samplers. twin.py defines each function in a few lines of NumPy. */
#include "kernel.h"

enum { ROUNDS = 4, MIN_BITS = 8, FAN = 8, MAX_LEVELS = 24, LANES = 16 };

/* A Feistel network over the next power of two, applied again until the result is below `size`. */
void permute(int64_t *indices, size_t count, uint64_t size, uint64_t key) {
    int bits = MIN_BITS;
    while ((size - 1) >> bits) bits++;
    int low_bits = bits / 2;
    uint64_t low_mask = ((uint64_t)1 << low_bits) - 1, high_mask = ((uint64_t)1 << (bits - low_bits)) - 1;
    for (size_t first = 0; first < count; first += 256) {
        /* A list of those still too large, since a branch on each would be a coin toss. */
        size_t waiting[256], left = smaller(256, count - first);
        for (size_t i = 0; i < left; i++) waiting[i] = first + i;
        while (left) {
            size_t again = 0;
            for (size_t i = 0; i < left; i++) {
                uint64_t value = (uint64_t)indices[waiting[i]], low = value & low_mask, high = value >> low_bits;
                for (uint64_t round = 0; round < ROUNDS; round += 2) {
                    high = (high + scramble(low + key + (round << 40))) & high_mask;
                    low = (low + scramble(high + key + ((round + 1) << 40))) & low_mask;
                }
                value = high << low_bits | low;
                indices[waiting[i]] = (int64_t)value;
                waiting[again] = waiting[i];
                again += value >= size;
            }
            left = again;
        }
    }
}

/* Binary searches that run abreast, so that their cache misses overlap. */
void locate(const int64_t *bounds, size_t bound_count, const int64_t *indices, size_t count, int64_t *out) {
    for (size_t first = 0; first < count; first += LANES) {
        size_t lanes = smaller(LANES, count - first), found[LANES] = {0};
        for (size_t left = bound_count, half; (half = left / 2); left -= half)
            for (size_t i = 0; i < lanes; i++)
                found[i] += half & (0 - (size_t)(bounds[found[i] + half] <= indices[first + i]));
        for (size_t i = 0; i < lanes; i++) out[first + i] = (int64_t)found[i];
    }
}

/* The sum tree holds the leaves, then the sums of each FAN of them, and so on up to one group of FAN. */
static int tree_levels(size_t leaves, size_t starts[MAX_LEVELS + 1]) {
    int levels = 0;
    starts[0] = 0;
    do {
        leaves = (leaves + FAN - 1) / FAN;
        starts[levels + 1] = starts[levels] + leaves * FAN;
        levels++;
    } while (leaves > 1);
    return levels;
}

size_t tree_size(size_t leaves) {
    size_t starts[MAX_LEVELS + 1];
    return starts[tree_levels(leaves, starts)];
}

INLINE double group_sum(const double *group) {
    double sum = group[0];
    for (int i = 1; i < FAN; i++) sum += group[i];
    return sum;
}

/* Sums are recomputed, never adjusted, so rounding errors cannot pile up. */
void tree_set(double *tree, size_t leaves, const int64_t *indices, const double *values, size_t count) {
    size_t starts[MAX_LEVELS + 1];
    int levels = tree_levels(leaves, starts);
    for (size_t i = 0; i < count; i++) tree[indices[i]] = values[i];
    for (int level = 1; level < levels; level++)
        for (size_t i = 0; i < count; i++) {
            size_t node = (size_t)indices[i] >> 3 * level;
            tree[starts[level] + node] = group_sum(tree + starts[level - 1] + node * FAN);
        }
}

void tree_draw(const double *tree, size_t leaves, double *fractions, size_t count, int64_t *out) {
    size_t starts[MAX_LEVELS + 1];
    int levels = tree_levels(leaves, starts);
    double total = group_sum(tree + starts[levels - 1]);
    for (size_t i = 0; i < count; i++) fractions[i] *= total, out[i] = 0;
    for (int level = levels - 1; level >= 0; level--) {
        size_t last_group = level ? (starts[level] - starts[level - 1]) / FAN - 1 : leaves - 1;
        for (size_t i = 0; i < count; i++) {
            const double *group = tree + starts[level] + out[i] * FAN;
            double before[FAN] = {0};
            size_t child = 0;
            for (int j = 1; j < FAN; j++) child += (before[j] = before[j - 1] + group[j - 1]) <= fractions[i];
            while (UNLIKELY(child && group[child] == 0)) child--; /* rounding overshot the last weight */
            fractions[i] -= before[child];
            out[i] = (int64_t)smaller((size_t)out[i] * FAN + child, last_group);
            if (level) prefetch((uintptr_t)(tree + starts[level - 1] + out[i] * FAN));
        }
    }
}
