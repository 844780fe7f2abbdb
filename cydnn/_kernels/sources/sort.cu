// A stable bitonic sort of rows of Keys, which also gives each key's former position.
// A row has room for a power of two, of which `length` are keys. Steps whose pairs lie within a TILE run
// together in shared memory, and each other step is a launch.

constexpr int TILE = 4 * THREADS;

struct Geometry {
    Whole count, room, length;
    // For each launch, the logarithms of the size of the runs that it merges, and of its first distance.
    unsigned char steps[512][2];
};

INLINE bool precedes(Key a, int a_from, Key b, int b_from, int length) {
    if (a_from >= length || b_from >= length || a == b || (a != a && b != b)) return a_from < b_from;
    return (a < b || b != b) != DESCENDING;
}

// Orders the pair with this number among those `distance` apart. `start` is where `keys` is in all rows.
INLINE void order(Key* keys, int* from, Index start, Index pair, Index size, Index distance, const Geometry& g) {
    const Index i = (pair & ~(distance - 1)) * 2 + (pair & (distance - 1)), j = i + distance;
    if (start + j >= Index(g.count)) return;
    const Key a = keys[i], b = keys[j];
    const int a_from = from[i], b_from = from[j];
    const bool rises = ((start + i) & (Index(g.room) - 1) & size) == 0;
    if (precedes(a, a_from, b, b_from, g.length) != rises)
        keys[i] = b, keys[j] = a, from[i] = b_from, from[j] = a_from;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    __shared__ Key keys[TILE];
    __shared__ int from[TILE];
    Key* all_keys = static_cast<Key*>(a.arrays[0]);
    int* all_from = static_cast<int*>(a.arrays[1]);
    const Index last_size = Index(1) << g.steps[a.stage][0], first_distance = Index(1) << g.steps[a.stage][1];
    const Index start = Index(blockIdx.x) * TILE;
    if (first_distance >= TILE) {
        for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS)
            order(all_keys, all_from, 0, start / 2 + pair, last_size, first_distance, g);
        return;
    }
    for (int i = threadIdx.x; i < TILE && start + i < Index(g.count); i += THREADS) {
        from[i] = a.stage ? all_from[start + i] : (start + i) & (g.room - 1);
        keys[i] = from[i] < g.length ? all_keys[start + i] : 0;
    }
    for (Index size = a.stage ? last_size : 2; size <= last_size; size *= 2)
        for (Index distance = minimum(size, Index(TILE)) / 2; distance; distance /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS)
                order(keys, from, start, pair, size, distance, g);
        }
    __syncthreads();
    for (int i = threadIdx.x; i < TILE && start + i < Index(g.count); i += THREADS)
        all_keys[start + i] = keys[i], all_from[start + i] = from[i];
}
