#include "kernel.h"

static uint32_t table[8][256];

void crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < 8; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
            table[slice][byte] = crc;
        }
    }
}

static uint32_t add_words(uint32_t crc, const uint8_t *data, size_t words) {
    for (size_t i = 0; i < words; i++) {
        uint64_t word = load64(data + 8 * i) ^ crc;
        crc = 0;
        for (int byte = 0; byte < 8; byte++) crc ^= table[7 - byte][(word >> 8 * byte) & 255];
    }
    return crc;
}

#if defined(HAVE_AVX2)
#define CRC_TARGET VECTORS
#define add_word _mm_crc32_u64
#elif defined(HAVE_NEON) && defined(__clang__)
#define CRC_TARGET TARGET("crc")
#define add_word(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#elif defined(HAVE_NEON)
#ifndef _MSC_VER
#include <arm_acle.h>
#endif
#define CRC_TARGET TARGET("+crc")
#define add_word(crc, word) __crc32cd((uint32_t)(crc), word)
#endif

#ifdef CRC_TARGET
CRC_TARGET static uint32_t add_words_in_hardware(uint64_t crc, const uint8_t *data, size_t words) {
    for (size_t i = 0; i < words; i++) crc = add_word(crc, load64(data + 8 * i));
    return (uint32_t)crc;
}

CRC_TARGET static void add_thirds_in_hardware(uint32_t crcs[3], const uint8_t *data, size_t third) {
    uint64_t first = ~crcs[0], second = ~crcs[1], last = ~crcs[2];
    for (const uint8_t *end = data + third; data < end; data += 8) {
        first = add_word(first, load64(data));
        second = add_word(second, load64(data + third));
        last = add_word(last, load64(data + 2 * third));
    }
    crcs[0] = ~(uint32_t)first, crcs[1] = ~(uint32_t)second, crcs[2] = ~(uint32_t)last;
}
#else
#define add_words_in_hardware add_words
#define add_thirds_in_hardware add_thirds
#endif

static void add_thirds(uint32_t crcs[3], const uint8_t *data, size_t third) {
    for (size_t i = 0; i < 3; i++) crcs[i] = crc32c(crcs[i], data + i * third, third);
}

uint32_t crc32c(uint32_t so_far, const uint8_t *data, size_t size) {
    uint32_t crc = use_vectors ? add_words_in_hardware(~so_far, data, size / 8) : add_words(~so_far, data, size / 8);
    for (size_t i = size - size % 8; i < size; i++) crc = (crc >> 8) ^ table[0][(crc ^ data[i]) & 255];
    return ~crc;
}

uint32_t crc32c_of_thirds(const uint8_t *data, size_t size) {
    uint32_t crcs[3] = {0};
    size_t third = size / 24 * 8;
    (use_vectors ? add_thirds_in_hardware : add_thirds)(crcs, data, third);
    crcs[2] = crc32c(crcs[2], data + 3 * third, size - 3 * third);
    return crc32c(0, (const uint8_t *)crcs, sizeof crcs);
}
