/* Brings rows of changing length to one length. twin.py defines the same in a few lines of NumPy. */
#include <string.h>

#include "kernel.h"

INLINE void copy_items(const uint8_t *row, const uint32_t *picks, size_t count, size_t item_bytes, uint8_t *out) {
    for (size_t i = 0; i < count; i++) memcpy(out + i * item_bytes, row + picks[i] * item_bytes, item_bytes);
}

void pick_items(const uint8_t *row, size_t items, size_t item_bytes, uint64_t key, size_t wanted, uint32_t *scratch,
                uint8_t *out) {
    if (items <= wanted) {
        if (items) memcpy(out, row, items * item_bytes);
        memset(out + items * item_bytes, 0, (wanted - items) * item_bytes);
        return;
    }
    /* The first distinct ones of uniform draws. A repeat is written too and then overwritten, to save a branch. */
    uint32_t *picks = scratch, *seen = scratch + wanted;
    memset(seen, 0, (items / 32 + 1) * sizeof *seen);
    for (size_t found = 0; found < wanted; key++) {
        uint32_t item = (uint32_t)(scramble(key) * items >> 32), bit = (uint32_t)1 << item % 32;
        prefetch((uintptr_t)row + item * item_bytes);
        picks[found] = item;
        found += !(seen[item / 32] & bit);
        seen[item / 32] |= bit;
    }
    /* With a constant size, the compiler copies a point without a call. */
    if (item_bytes == 12) copy_items(row, picks, wanted, 12, out);
    else if (item_bytes == 16) copy_items(row, picks, wanted, 16, out);
    else if (item_bytes == 24) copy_items(row, picks, wanted, 24, out);
    else copy_items(row, picks, wanted, item_bytes, out);
}
