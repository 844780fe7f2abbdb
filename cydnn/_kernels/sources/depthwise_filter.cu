// A depthwise convolution's filter gradient. The arrays are x, dy and dw, and the numbers alpha and beta.
// Each block sums over its tiles, and a second stage adds the blocks' sums. Every order is fixed.

constexpr int SUMS = chunk(DEPTH) * chunk(HEIGHT) * chunk(WIDTH) * V;
constexpr int BUFFER_SIZE = SOURCE_SIZE + TARGET_SIZE;

INLINE void finish(const Arguments& a, int at, float sum) {
    Element& result = static_cast<Element*>(a.arrays[2])[at];
    const float alpha = a.numbers[0].real, beta = a.numbers[1].real;
    narrow(result, beta == 0 ? alpha * sum : alpha * sum + beta * widen(result));
}

// The sum over each run of `count` threads, which is a power of two.
INLINE float sum_over(int count, float value) {
    for (int distance = 1; distance < count; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// `room` is how much of the image there is from the patch's start. The zeros past it must not be
// multiplied, since x may be infinite there.
INLINE void add_patch(const Element* source, const Element* target, const Point& room, float (&sums)[SUMS]) {
    const auto is_real = [&](int axis, int t) {
        return !is_ragged(axis) || t == 0 || t * spacing(axis) < room[axis];
    };
    for_each_meeting(source, [&](const SourceRow& row, int td, int th, int kd, int kh) {
        TargetRow gradient;
        gradient.read(target, td, th);
        UNROLLED for (int t = 0; t < patch(WIDTH); ++t)
            UNROLLED for (int n = 0; n < chunk(WIDTH) * V; ++n) {
                float& sum = sums[(kd * chunk(HEIGHT) + kh) * chunk(WIDTH) * V + n];
                const float more = sum + row.of[position(WIDTH, t, n / V) * V + n % V] * gradient.of[t * V + n % V];
                sum = is_real(HEIGHT, th) & is_real(WIDTH, t) ? more : sum;
            }
    });
}

// Adds up each team's sums through shared memory, ROUND of them at a time, with ADDERS threads for each.
INLINE void add_teams(const Arguments& a, const Geometry& g, int first_channel, Index split,
                      const float (&sums)[SUMS]) {
    constexpr int TEAMS = LANES * CHUNKS, PITCH = TEAM | 1;
    float* const shared = dynamic_shared<float>();
    const int channels = g.images[TARGET].sizes[CHANNEL];
    const Worker worker;
    UNROLLED for (int first = 0; first < SUMS; first += ROUND) {
        const int count = minimum(ROUND, SUMS - first);
        __syncthreads();
        UNROLLED for (int n = 0; n < ROUND; ++n)
            if (n < count && worker.crew < CHUNKS)
                shared[((worker.crew * LANES + worker.lane) * count + n) * PITCH + worker.member] = sums[first + n];
        __syncthreads();
        _Pragma("unroll 4") for (int start = 0; start < TEAMS * count; start += BLOCK / ADDERS) {
            const unsigned line = start + threadIdx.x / ADDERS, team = line / count, n = first + line % count;
            float sum = 0;
            UNROLLED for (int turn = 0; turn < blocks(TEAM, ADDERS); ++turn) {
                const int member = turn * ADDERS + threadIdx.x % ADDERS;
                if (team < TEAMS && member < TEAM) sum += shared[line * PITCH + member];
            }
            sum = sum_over(ADDERS, sum);

            // A chunk's taps follow one another in the window, but the last chunk may overhang it.
            const Point base = CHUNKS == 1 ? Point{} : chunk_start(team / LANES);
            int taps = 1, tap = 0;
            UNROLLED for (int axis = DEPTH; axis < AXES; ++axis) {
                taps *= minimum(chunk(axis), window(axis) - base[axis]);
                tap = tap * window(axis) + base[axis];
            }
            tap += n / V;
            const int channel = first_channel + team % LANES * V + n % V;
            if (threadIdx.x % ADDERS || team >= TEAMS || n / V >= taps || channel >= channels) continue;
            const int at = channel * TAPS + (g.flips ? TAPS - 1 - tap : tap);
            if (g.splits == 1) finish(a, at, sum);
            else reinterpret_cast<float*>(a.scratch)[Whole(split) * (channels * TAPS) + at] = sum;
        }
    }
}

INLINE void add_blocks(const Arguments& a, const Geometry& g) {
    constexpr int AT_ONCE = 16;
    Index at = blockIdx.x * BLOCK + threadIdx.x;
    const Index part = g.adders.take(at), adders = g.adders.size, splits = g.splits;
    const Index size = Index(g.images[TARGET].sizes[CHANNEL]) * TAPS;
    const float* partial = reinterpret_cast<const float*>(a.scratch) + at;
    float sum = 0;
    for (Index first = part; at < size && first < splits; first += AT_ONCE * adders) {
        float terms[AT_ONCE];
        UNROLLED for (int n = 0; n < AT_ONCE; ++n) {
            const Index split = first + n * adders;
            terms[n] = split < splits ? partial[Whole(split) * size] : 0;
        }
        UNROLLED for (int n = 0; n < AT_ONCE; ++n) sum += terms[n];
    }
    sum = sum_over(adders, sum);
    if (at < size && part == 0) finish(a, at, sum);
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) run(const Arguments a, const Geometry g) {
    if (a.stage == 1) return add_blocks(a, g);
    Element* const buffers = dynamic_shared<Element>();
    Index split = blockIdx.x;
    const int first_channel = g.tiles_along[CHANNEL].take(split) * tile(CHANNEL);
    const auto fetch_both = [&](Index number, int buffer) {
        const Tile at(g, first_channel, number);
        fetch<SOURCE>(g, at, a.arrays[0], buffers + buffer * BUFFER_SIZE);
        fetch<TARGET>(g, at, a.arrays[1], buffers + buffer * BUFFER_SIZE + SOURCE_SIZE);
    };
    const Worker worker;
    const Point tap = chunk_start(worker.crew);
    float sums[SUMS] = {};

    if (BUFFERS == 2) fetch_both(split, 0);
    int buffer = 0;
    for (Index number = split; number < Index(g.tiles); number += Index(g.splits), buffer = (buffer + 1) % BUFFERS) {
        if (BUFFERS == 1) {
            __syncthreads();
            fetch_both(number, 0);
        }
        finish_copies();
        __syncthreads();
        if (BUFFERS == 2 && number + Index(g.splits) < Index(g.tiles))
            fetch_both(number + Index(g.splits), 1 - buffer);
        const Tile at(g, first_channel, number);
        const Element* source = buffers + buffer * BUFFER_SIZE;
        _Pragma("unroll 1") for (int n = worker.member; worker.crew < CHUNKS && n < PATCHES; n += TEAM) {
            const Point place = patch_start(worker.lane, n);
            Point room;
            bool is_real = true;
            UNROLLED for (int axis = DEPTH; axis < AXES; ++axis) {
                const int start = at.origin[axis] + place[axis] * spacing(axis);
                room[axis] = is_flat(axis) ? 1 : int(g.images[TARGET].sizes[axis]) - start;
                is_real &= room[axis] > 0;
            }
            if (is_real)
                add_patch(source + source_offset(place, tap), source + SOURCE_SIZE + target_offset(place), room, sums);
            if (TEAM == PATCHES) break;
        }
    }
    add_teams(a, g, first_channel, split, sums);
}
