// Writes the panels that compact.h describes, and reads rows back.
#include "compact.h"

#include "bfloat.h"

#define BYTE_VALUES 256
// The bytes that a shuffle interleaves with their neighbours, within each 128 bits of a vector.
#define INTERLEAVED 8

// A patch costs a product as much as a step. With more than this, a plain panel would be quicker.
INLINE i64 most_patches(const Matrix *w) { return w->inputs / 2; }

bool may_compact(const Matrix *w) {
    return bfloat_pays() && w->type == BFLOAT16 && w->inputs % 2 == 0 &&
           compact_bytes(w) + most_patches(w) * (i64)sizeof(Patch) <= panel_bytes(w);
}

INLINE int place_of(i64 slot, i64 input) { return 2 * slot + input % 2; }

// Returns where a place's byte and code lie in a step, so that interleaving puts them in order.
INLINE int position_of(int place) {
    const int vector = place / (2 * LANES), word = place % (2 * LANES);
    return (word / INTERLEAVED * 2 + vector) * INTERLEAVED + word % INTERLEAVED;
}

static void put(Step *step, int place, uint8_t code, uint8_t low_byte) {
    const int position = position_of(place), half = sizeof step->codes;
    step->low_bytes[position] = low_byte;
    step->codes[position % half] |= code << position / half * 4;
}

static bf16 get(const CompactPanel *panel, i64 slot, i64 input) {
    const Step *step = &panel->steps[input / 2];
    const int position = position_of(place_of(slot, input)), half = sizeof step->codes;
    const int code = step->codes[position % half] >> position / half * 4 & (HIGH_CODES - 1);
    return panel->high_bytes[code] << 8 | step->low_bytes[position];
}

// Code 0 is that of zero, which patches and padding need. The others go to the commonest bytes.
static void choose_high_bytes(CompactPanel *panel, const bf16 *const *rows, i64 inputs) {
    i64 counts[BYTE_VALUES] = {0};
    for (i64 slot = 0; slot < 2 * LANES; slot++)
        for (i64 k = 0; rows[slot] && k < inputs; k++) counts[rows[slot][k] >> 8]++;
    for (int code = 1; code < HIGH_CODES; code++) {
        int commonest = 1;
        for (int byte = 2; byte < BYTE_VALUES; byte++)
            if (counts[byte] > counts[commonest]) commonest = byte;
        panel->high_bytes[code] = commonest;
        counts[commonest] = 0;
    }
}

bool pack_compact(const Matrix *w, i64 group, i64 index, const bf16 *const *rows) {
    CompactPanel *panel = compact_at(w, group, index);
    Patch *patches = (Patch *)compact_at(w, group, panel_count(w)) + index * most_patches(w);
    memset(panel, 0, compact_bytes(w));
    panel->patch_offset = (char *)patches - (char *)panel;
    choose_high_bytes(panel, rows, w->inputs);

    int8_t codes[BYTE_VALUES];
    memset(codes, -1, sizeof codes);
    for (int code = 0; code < HIGH_CODES; code++) codes[panel->high_bytes[code]] = code;
    for (i64 slot = 0; slot < 2 * LANES; slot++)
        for (i64 k = 0; rows[slot] && k < w->inputs; k++) {
            const bf16 value = rows[slot][k];
            const int code = codes[value >> 8];
            if (code >= 0) {
                put(&panel->steps[k / 2], place_of(slot, k), code, value & 0xff);
                continue;
            }
            if (panel->patch_count == most_patches(w)) return false;
            patches[panel->patch_count++] = (Patch){k / 2, place_of(slot, k), value};
        }
    return true;
}

void read_compact_row(const Matrix *w, i64 row, float *to) {
    const CompactPanel *panel = compact_at(w, 0, row / panel_columns(w));
    const i64 slot = row % panel_columns(w);
    for (i64 k = 0; k < w->inputs; k++) to[k] = from_bf16(get(panel, slot, k));
    for (i64 i = 0; i < panel->patch_count; i++) {
        const Patch patch = patches_of(panel)[i];
        if (patch.place / 2 == slot) to[2 * patch.step + patch.place % 2] = from_bf16(patch.value);
    }
}
