// A depthwise convolution's forward pass, or its data gradient, which is one over a spread source.
// target = activated(alpha * sums + bias + beta * addend). The numbers are alpha, beta and the activation's.

constexpr int CHUNK_PACKS = blocks(chunk(WIDTH) * V, 4);
using Weights = Pack<float, 4>;

// Lays the block's filters out as [lane][row][column][V], times alpha.
INLINE void stage_weights(const Arguments& a, const Geometry& g, int first_channel, float* weights) {
    const Element* filters = static_cast<const Element*>(g.filter_first ? a.arrays[0] : a.arrays[1]);
    filters += Whole(first_channel) * TAPS;
    const int channels = int(g.images[TARGET].sizes[CHANNEL]) - first_channel;
    const float alpha = a.numbers[0].real;
    // A thread keeps its tap and goes through the lanes, which leaves little to compute for each.
    constexpr int AT_ONCE = BLOCK > TAPS ? BLOCK / TAPS : 1, TURNS = blocks(LANES, AT_ONCE);
    _Pragma("unroll 1") for (unsigned n = threadIdx.x; n < AT_ONCE * TAPS; n += BLOCK) {
        const int first_lane = n / TAPS, tap = n % TAPS;
        const Element* from = filters + first_lane * V * TAPS + (g.flips ? TAPS - 1 - tap : tap);
        float* to = weights + first_lane * LANE_PITCH + tap / window(WIDTH) * ROW_PITCH + tap % window(WIDTH) * V;
        Element values[TURNS][V] = {};
        UNROLLED for (int turn = 0; turn < TURNS; ++turn)
            UNROLLED for (int v = 0; v < V; ++v)
                if ((first_lane + turn * AT_ONCE) * V < channels)
                    values[turn][v] = from[(turn * AT_ONCE * V + v) * TAPS];
        UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
            Pack<float> pack;
            UNROLLED for (int v = 0; v < V; ++v) pack.of[v] = alpha * widen(values[turn][v]);
            if (first_lane + turn * AT_ONCE < LANES) store<DENSE>(to, turn * AT_ONCE * LANE_PITCH, 1, pack);
        }
    }
}

INLINE bool in_window(int axis, int tap) { return window(axis) % chunk(axis) == 0 || tap < window(axis); }

INLINE void add_chunk(const Element* source, const float* weights, const Point& tap,
                      TargetRow (&sums)[patch(DEPTH)][patch(HEIGHT)]) {
    weights += (tap[DEPTH] * window(HEIGHT) + tap[HEIGHT]) * ROW_PITCH + tap[WIDTH] * V;
    for_each_meeting(source, [&](const SourceRow& row, int td, int th, int kd, int kh) {
        if (!in_window(DEPTH, tap[DEPTH] + kd) || !in_window(HEIGHT, tap[HEIGHT] + kh)) return;
        Weights packs[CHUNK_PACKS];
        UNROLLED for (int p = 0; p < CHUNK_PACKS; ++p)
            packs[p] = load<float, DENSE, 4>(weights, (kd * window(HEIGHT) + kh) * ROW_PITCH + p * 4);
        UNROLLED for (int k = 0; k < chunk(WIDTH); ++k) {
            if (!in_window(WIDTH, tap[WIDTH] + k)) continue;
            UNROLLED for (int n = 0; n < patch(WIDTH) * V; ++n) {
                const int at = position(WIDTH, n / V, k), weight = k * V + n % V;
                if (at % spread(WIDTH) == 0)
                    sums[td][th].of[n] += row.of[at / spread(WIDTH) * V + n % V] * packs[weight / 4].of[weight % 4];
            }
        }
    });
}

INLINE void compute_patch(const Arguments& a, const Point& place, const Element* source, const float* weights,
                          const float (&bias)[V], Element* target) {
    TargetRow sums[patch(DEPTH)][patch(HEIGHT)];
    UNROLLED for (int td = 0; td < patch(DEPTH); ++td)
        UNROLLED for (int th = 0; th < patch(HEIGHT); ++th)
            UNROLLED for (int n = 0; n < patch(WIDTH) * V; ++n) sums[td][th].of[n] = bias[n % V];
    _Pragma("unroll 1") for (int number = 0; number < CHUNKS; ++number) {
        const Point tap = chunk_start(number);
        add_chunk(source + source_offset(place, tap), weights, tap, sums);
    }
    target += target_offset(place);
    UNROLLED for (int td = 0; td < patch(DEPTH); ++td)
        UNROLLED for (int th = 0; th < patch(HEIGHT); ++th) {
            TargetRow &row = sums[td][th], addend;
            if (ADDS) addend.read(target, td, th);
            UNROLLED for (int n = 0; n < patch(WIDTH) * V; ++n) {
                if (ADDS) row.of[n] += float(a.numbers[1].real) * addend.of[n];
                row.of[n] = activated(row.of[n], float(a.numbers[2].real));
            }
            row.write(target, td, th);
        }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) run(const Arguments a, const Geometry g) {
    Element* const sources = dynamic_shared<Element>();
    Element* const target = sources + BUFFERS * SOURCE_SIZE;
    float* const weights = reinterpret_cast<float*>(target + TARGET_SIZE);
    void* const source_array = g.filter_first ? a.arrays[1] : a.arrays[0];
    Index number = blockIdx.x;
    const int first_channel = g.tiles_along[CHANNEL].take(number) * tile(CHANNEL);
    Tile at(g, first_channel, number);
    fetch<SOURCE>(g, at, source_array, sources);
    stage_weights(a, g, first_channel, weights);

    const Worker worker;
    const int channel = first_channel + worker.lane * V;
    const bool works = worker.crew == 0 && channel < int(g.images[TARGET].sizes[CHANNEL]);
    float bias[V] = {};
    if (BIASED && works)
        UNROLLED for (int v = 0; v < V; ++v)
            bias[v] = widen(static_cast<const Element*>(a.arrays[2])[channel + v]);

    for (int buffer = 0;; buffer = (buffer + 1) % BUFFERS) {
        // A thread fetches the very places that it wrote back, so this needs no barrier before it.
        if (ADDS) fetch<TARGET>(g, at, a.arrays[BIASED ? 3 : 2], target);
        finish_copies();
        __syncthreads();
        number += Index(g.splits);
        const bool is_last = number >= Index(g.tiles);
        const Tile next(g, first_channel, number);
        if (BUFFERS == 2 && !is_last) fetch<SOURCE>(g, next, source_array, sources + (1 - buffer) * SOURCE_SIZE);
        _Pragma("unroll 1") for (int n = worker.member; works && n < PATCHES; n += TEAM) {
            compute_patch(a, patch_start(worker.lane, n), sources + buffer * SOURCE_SIZE,
                          weights + worker.lane * LANE_PITCH, bias, target);
            if (TEAM == PATCHES) break;
        }
        __syncthreads();
        if (BUFFERS == 1 && !is_last) fetch<SOURCE>(g, next, source_array, sources);
        write_back(g, at, a.arrays[TARGET_AT], target);
        if (is_last) return;
        at = next;
    }
}
