// Gathers a packed array from another, or with SCATTERS puts its elements back. See remapping.py.
// The packed array is seen as rows of vectors. A thread keeps to one column, so that it works out the
// column's part of each address once. RUN neighbours are also neighbours in the other array.

struct Digit { Divider size; Whole step; };

struct Geometry {
    Whole rows, start;
    Divider vectors;  // in a row
    struct { Whole start, size; } bounds[BOUNDS];
    Digit digits[DIGITS];
};

// What a row or a column adds to an offset, and to each index that may leave its bounds.
struct Spot {
    Offset offset;
    int indices[BOUNDS];

    INLINE void move(const Digit& digit, Index count, const int (&moves)[BOUNDS]) {
        offset += Offset(count) * Offset(digit.step);
        UNROLLED for (int n = 0; n < BOUNDS; ++n) indices[n] += int(count) * moves[n];
    }
};

INLINE Spot row_spot(const Geometry& g, Index rest);
INLINE Spot column_spot(const Geometry& g, Index rest);

INLINE bool is_inside(const Geometry& g, const Spot& row, const Spot& column) {
    bool inside = true;
    UNROLLED for (int n = 0; n < CHECKED; ++n)
        inside &= unsigned(row.indices[n] + column.indices[n]) < unsigned(g.bounds[n].size);
    return inside;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    Index position = thread_number();
    const Index column = g.vectors.take(position) * V, width = Index(g.vectors.size) * V;
    Spot columns[V / RUN];
    UNROLLED for (int n = 0; n < V / RUN; ++n) {
        columns[n] = column_spot(g, column + n * RUN);
        columns[n].offset += Offset(g.start);
        UNROLLED for (int m = 0; m < CHECKED; ++m) columns[n].indices[m] += int(g.bounds[m].start);
    }
    // Where rows are short, LANES neighbouring threads take neighbouring rows.
    Index first = position / LANES * (LANES * TURNS * ROUNDS) + position % LANES;
    _Pragma("unroll 1") for (int round = 0; round < ROUNDS; ++round, first += LANES * TURNS) {
        union { Pack<Element> whole; Pack<Element, RUN> runs[V / RUN]; } held[TURNS] = {};
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const Index row = first + turn * LANES;
            const Spot spot = row_spot(g, row);
            if (SCATTERS && row < Index(g.rows))
                held[turn].whole = load<Element, DENSE>(a.arrays[0], row * width + column);
            UNROLLED for (int n = 0; n < V / RUN; ++n)
                if (!SCATTERS && row < Index(g.rows) && is_inside(g, spot, columns[n]))
                    held[turn].runs[n] = load<Element, DENSE, RUN>(a.arrays[0], spot.offset + columns[n].offset);
        }
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            const Index row = first + turn * LANES;
            const Spot spot = row_spot(g, row);
            if (row >= Index(g.rows)) return;
            if (!SCATTERS) store<DENSE>(a.arrays[1], row * width + column, 1, held[turn].whole);
            else if (is_inside(g, spot, columns[0]))
                store<DENSE>(a.arrays[1], spot.offset + columns[0].offset, 1, held[turn].whole);
        }
    }
}
