// Copies an array whose innermost axis is not its destination's, through tiles in shared memory.
// Element is any type of the elements' size. Array 0 is the source.

constexpr int TILE = 64, PER_LINE = TILE / V, TURNS = TILE * PER_LINE / THREADS;

struct Geometry {
    Whole width, height;  // along the source's innermost axis, and along the destination's
    Whole source_step, destination_step;  // from one line of each to its next
    Divider tiles_wide, tiles_high;
    Axes<RANK, 2> planes;
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    // The extra word in each line puts a column's elements into different banks.
    __shared__ Element tile[TILE][TILE + (sizeof(Element) < 4 ? 4 / sizeof(Element) : 1)];
    Index rest = blockIdx.x;
    const Offset left = g.tiles_wide.take(rest) * TILE, top = g.tiles_high.take(rest) * TILE;
    Offset plane[2] = {};
    g.planes.add_offsets(rest, plane);
    const int along = threadIdx.x % PER_LINE * V, first_line = threadIdx.x / PER_LINE;

    Pack<Element> packs[TURNS] = {};
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const Offset y = top + first_line + turn * (TILE / TURNS), x = left + along;
        if (x < Offset(g.width) && y < Offset(g.height))
            packs[turn] = load<Element, DENSE>(a.arrays[0], plane[0] + y * Offset(g.source_step) + x);
    }
    UNROLLED for (int turn = 0; turn < TURNS; ++turn)
        UNROLLED for (int v = 0; v < V; ++v)
            tile[first_line + turn * (TILE / TURNS)][along + v] = packs[turn].of[v];
    __syncthreads();
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        const int line = first_line + turn * (TILE / TURNS);
        const Offset x = left + line, y = top + along;
        Pack<Element> pack;
        UNROLLED for (int v = 0; v < V; ++v) pack.of[v] = tile[along + v][line];
        if (x < Offset(g.width) && y < Offset(g.height))
            store<DENSE>(a.arrays[1], plane[1] + x * Offset(g.destination_step) + y, 1, pack);
    }
}
