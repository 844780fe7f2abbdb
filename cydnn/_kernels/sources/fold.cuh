// The frame of every formula's kernel, which source.py writes around these pieces.
//
// The elements form rows, and a reduction gives one value for each row. LANES threads share a row, and
// each takes BATCH vectors at a time, all loaded before any is used. A formula with no reduction is a
// MAP: one long row. Vectors run along a row, or if ACROSS, hold one element of V neighbouring rows.
// If HELD, a row is one batch, which stays in registers from one reduction to the next. If SPLIT,
// several blocks share a row, and the kernel is launched again after each round of reductions.

constexpr int ROWS = THREADS / LANES, ROW_VALUES = ACROSS ? V : 1;

struct Geometry {
    Whole rows, row_blocks, length, chunk, splits, count;
    Whole steps[ARRAYS];
    Axes<KEPT_RANK, ARRAYS> kept;
    Axes<FOLDED_RANK, ARRAYS> folded;
};

struct Offsets { Offset of[ARRAYS]; };

// A thread's share of the work.
struct Share {
    Index row, lane, split, begin, end;
    Offsets start;
    bool has_row;

    INLINE Share(const Geometry& g) : start{} {
        split = MAP ? blockIdx.x : SPLIT ? blockIdx.x / Index(g.row_blocks) : 0;
        lane = ACROSS ? threadIdx.x / ROWS : threadIdx.x % LANES;
        row = (blockIdx.x - split * Index(g.row_blocks)) * ROWS;
        row = MAP ? 0 : row + (ACROSS ? threadIdx.x % ROWS : threadIdx.x / LANES);
        has_row = MAP || row < Index(g.rows);
        begin = split * Index(g.chunk) + lane;
        end = has_row ? minimum((split + 1) * Index(g.chunk), Index(g.length)) : 0;
        if (!MAP && has_row) g.kept.add_offsets(row, start.of);
    }

    INLINE Offsets offsets(const Geometry& g, Index position) const {
        Offsets at = start;
        g.folded.add_offsets(position, at.of);
        return at;
    }

    INLINE bool writes_row() const { return has_row && lane == 0 && split == 0; }
};

#define EACH_BATCH \
    for (Index base = share.begin, done = 0; HELD ? !done : base < share.end; \
         base += LANES * BATCH, done = 1)
#define EACH_VECTOR \
    UNROLLED for (int t = 0; t < BATCH; ++t) \
        if (base + t * LANES < share.end) \
            if (const Offsets at = share.offsets(g, base + t * LANES); true)
#define EACH_ELEMENT UNROLLED for (int v = 0; v < V; ++v)
#define EACH_ROW_VALUE UNROLLED for (int v = 0; v < ROW_VALUES; ++v)

INLINE Real largest(Real) { return infinity(); }
INLINE Whole largest(Whole) { return 0x7FFFFFFFFFFFFFFF; }

struct Sum {
    template <typename T> static INLINE T start() { return 0; }
    template <typename T> static INLINE T join(T a, T b) { return a + b; }
};
struct Prod {
    template <typename T> static INLINE T start() { return 1; }
    template <typename T> static INLINE T join(T a, T b) { return a * b; }
};
struct Min {
    template <typename T> static INLINE T start() { return largest(T()); }
    template <typename T> static INLINE T join(T a, T b) { return minimum(a, b); }
};
struct Max {
    template <typename T> static INLINE T start() { return -largest(T()) - 1; }
    template <typename T> static INLINE T join(T a, T b) { return maximum(a, b); }
};

// Joins the values of a row's lanes, in an order that never changes. Each lane gets the result.
template <typename Op, typename T>
INLINE T over_lanes(T value) {
    constexpr int NEAREST = ACROSS ? ROWS : 1, SPAN = NEAREST * LANES;
    UNROLLED for (int distance = NEAREST; distance < SPAN && distance < 32; distance *= 2)
        value = Op::join(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
    constexpr int STEP = NEAREST > 32 ? NEAREST : 32;
    if (SPAN > STEP) {
        __shared__ T shared[THREADS];
        shared[threadIdx.x] = value;
        __syncthreads();
        const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % STEP;
        value = shared[first];
        UNROLLED for (int other = STEP; other < SPAN; other += STEP)
            value = Op::join(value, shared[first + other]);
        __syncthreads();
    }
    return value;
}

// The formula's reduction with this number.
template <typename Op, typename T, int NUMBER>
struct Total {
    T of[ROW_VALUES];

    INLINE Total() { EACH_ROW_VALUE of[v] = Op::template start<T>(); }
    INLINE T operator[](int v) const { return of[ACROSS ? v : 0]; }
    INLINE void add(int v, T x) { of[ACROSS ? v : 0] = Op::join((*this)[v], x); }
    INLINE void join_lanes() { EACH_ROW_VALUE of[v] = over_lanes<Op>(of[v]); }

    // Where a row's blocks leave their parts for the next launch.
    static INLINE Pack<T, ROW_VALUES>* parts(const Arguments& a, const Geometry& g, const Share& share) {
        char* region = a.scratch + NUMBER * ((g.rows * g.splits * ROW_VALUES * 8 + 15) / 16 * 16);
        return reinterpret_cast<Pack<T, ROW_VALUES>*>(region) + share.row * g.splits;
    }

    INLINE void leave(const Arguments& a, const Geometry& g, const Share& share) const {
        if (share.has_row && share.lane == 0) EACH_ROW_VALUE parts(a, g, share)[share.split].of[v] = of[v];
    }

    INLINE void collect(const Arguments& a, const Geometry& g, const Share& share) {
        const int splits = share.has_row ? g.splits : 0;
        _Pragma("unroll 4") for (int split = share.lane; split < splits; split += LANES) {
            const auto part = load<T, DENSE, ROW_VALUES>(parts(a, g, share) + split, 0);
            EACH_ROW_VALUE add(v, part[v]);
        }
    }
};
