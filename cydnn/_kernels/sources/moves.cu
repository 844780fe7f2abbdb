// Several small copies of rank 4 in one launch. All sizes are arguments, so new ones compile nothing.
// moves.py describes each kind. Offsets and strides count bytes.

enum Kind { COPY, MASK, STATISTIC, CLAMP, START, LENGTH, RAMP };

struct End { Whole slot, offset, strides[4]; };

struct Move {
    Whole first_block, count, kind, width, value, limit;
    Divider sizes[3];      // of the result's channels, rows and heads
    Whole rows, channels;  // that the source has
    End source, result;
};

struct Geometry { Move moves[MOVES]; };

template <typename T> INLINE T& as(char* address) { return *reinterpret_cast<T*>(address); }
INLINE Whole clamp(Whole x, Whole most) { return x < 0 ? 0 : x > most ? most : x; }

INLINE char* place(const Arguments& a, const End& end, const Whole (&index)[4]) {
    char* address = static_cast<char*>(a.arrays[end.slot]) + end.offset;
    UNROLLED for (int axis = 0; axis < 4; ++axis) address += index[axis] * end.strides[axis];
    return address;
}

template <typename T>
INLINE void copy(char* result, char* source, bool inside, T padding) {
    if (inside) padding = as<T>(source);
    as<T>(result) = padding;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    int number = 0;
    UNROLLED for (int n = 1; n < MOVES; ++n) number += blockIdx.x >= g.moves[n].first_block;
    const Move& move = g.moves[number];
    Index rest = Index(blockIdx.x - move.first_block) * THREADS + threadIdx.x;
    if (rest >= Index(move.count)) return;
    Whole index[4];
    UNROLLED for (int n = 0; n < 3; ++n) index[3 - n] = move.sizes[n].take(rest);
    index[0] = rest;
    char *source = place(a, move.source, index), *result = place(a, move.result, index);
    const bool inside = index[2] < move.rows && index[3] < move.channels;

    if (move.kind == COPY) {
        if (move.width == 16) copy(result, source, inside, Words<16>{});
        else if (move.width == 8) copy<Whole>(result, source, inside, move.value);
        else if (move.width == 4) copy<int>(result, source, inside, move.value);
        else if (move.width == 2) copy<short>(result, source, inside, move.value);
        else copy<char>(result, source, inside, move.value);
    } else if (move.kind == MASK) {
        as<short>(result) = inside && *source ? 0 : move.value;
    } else if (move.kind == STATISTIC) {
        as<float>(result) = inside && !(as<float>(source) < -1e30f) ? as<float>(source) : 1e30f;
    } else if (move.kind == CLAMP) {
        as<int>(result) = clamp(as<int>(source), move.limit);
    } else if (move.kind == START) {
        as<Whole>(result) = clamp(as<int>(source), move.limit) * move.value;
    } else if (move.kind == LENGTH) {
        const Whole end = clamp(as<int>(source + move.source.strides[0]), move.limit);
        as<int>(result) = clamp(end - clamp(as<int>(source), move.limit), move.value);
    } else {
        as<Whole>(result) = index[0] * move.value;
    }
}
