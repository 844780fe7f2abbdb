// A forward convolution of few input channels, as a product of pixels and filters whose depth is the taps.
// The arrays are x, w, the bias if BIASED, the residual if there is one, and y. The numbers are alpha,
// beta and the activation's coefficient.
//
// A warp multiplies PATCH pixels by the block's filters. The product's columns are whichever of the two
// is contiguous in y, in an order that leaves V neighbours with each thread.

constexpr int STEPS = (TAPS + 15) / 16, PAIRED_STEPS = RUNS * PAIRS / 8, W_PITCH = 16 * STEPS + 8;
constexpr int ROWS = CHANNELS_LAST ? PATCH : FILTERS, COLUMNS = CHANNELS_LAST ? FILTERS : PATCH;

struct Shared {
    Element x[2][X_SIZE], w[FILTERS][W_PITCH];
    Words<16> taps[STEPS][4];  // for each lane of a quad, the offsets in bytes of its four depths
    float bias[FILTERS];
};

using Filters = unsigned[FILTERS / 8][2];
using Sums = float[ROWS / 16][COLUMNS / 8][4];

// Where in y the `nth` of a thread's columns lies, by its place `t` in its quad.
INLINE unsigned column_of(unsigned nth, unsigned t) { return nth / V * 4 * V + t * V + nth % V; }
INLINE unsigned column_of_line(unsigned octet, unsigned line) { return column_of(2 * octet + line % 2, line / 2); }

INLINE unsigned line_of_column(unsigned column) {
    const unsigned nth = column / (4 * V) * V + column % V, t = column / V % 4;
    return nth / 2 * 8 + 2 * t + nth % 2;
}

INLINE void stage_filters(const Arguments& a, const Geometry& g, int first_filter, Shared& shared) {
    const Element* w = static_cast<const Element*>(a.arrays[1]) + Whole(first_filter + warp()) * TAPS;
    const int count = minimum(g.filters - first_filter, FILTERS);
    Element bias = {};  // it is stored last, so that its read overlaps those of the weights
    if (BIASED && threadIdx.x < count) bias = static_cast<const Element*>(a.arrays[2])[first_filter + threadIdx.x];
    _Pragma("unroll (STEPS <= 12 ? 6 : 2)") for (int first = 0; first < 16 * STEPS; first += 32) {
        const int depth = first + lane();
        const Tap tap(g, depth);
        if (depth >= 16 * STEPS) break;
        if (warp() == 0) shared.taps[depth / 16][depth % 8 / 2].of[depth % 16 / 8 * 2 + depth % 2] = 2 * tap.in_tile;
        const Element* weights = w + tap.in_filter;
        UNROLLED for (int further = 0; further < FILTERS; further += WARPS) {
            const int filter = further + warp();
            const Element weight = depth < TAPS && filter < count ? weights[further * TAPS] : Element{};
            if (further + WARPS <= FILTERS || filter < FILTERS)
                shared.w[CHANNELS_LAST ? line_of_column(filter) : filter][depth] = weight;
        }
    }
    if (BIASED && threadIdx.x < FILTERS) shared.bias[threadIdx.x] = widen(bias);
}

INLINE void load_filters(const Shared& shared, int step, Filters& filters) {
    UNROLLED for (int octet = 0; octet < FILTERS / 8; octet += 2) {
        unsigned *first = filters[octet], *second = filters[octet + 1];
        // These two orders leave the registers as `mma` needs them for columns and for rows.
        if (CHANNELS_LAST) {
            const Element* row = &shared.w[8 * octet + lane() / 16 * 8 + lane() % 8][16 * step + (lane() & 8)];
            load_matrices<false>(row, first[0], first[1], second[0], second[1]);
        } else {
            const Element* row = &shared.w[8 * octet + lane() % 16][16 * step + lane() / 16 * 8];
            load_matrices<false>(row, first[0], second[0], first[1], second[1]);
        }
    }
}

template <bool PAIRED>
INLINE void add_step(const Shared& shared, const char* (&windows)[PATCH / 8], int step, Sums& sums) {
    const Words<16> taps = shared.taps[step][lane() % 4];
    unsigned pixels[PATCH / 8][2];
    UNROLLED for (int octet = 0; octet < PATCH / 8; ++octet)
        UNROLLED for (int half = 0; half < 2; ++half) {
            const char *low = windows[octet] + taps.of[2 * half], *high = windows[octet] + taps.of[2 * half + 1];
            unsigned& word = pixels[octet][half];
            if (PAIRED) word = *reinterpret_cast<const unsigned*>(low);
            else word = word_of(*reinterpret_cast<const Element*>(low), *reinterpret_cast<const Element*>(high));
            // A zero weight would not hide an infinity.
            const int depth = 16 * step + 8 * half + lane() % 4 * 2;
            if (!PAIRED && 16 * step + 8 * half + 8 > TAPS) word &= mask_of(depth < TAPS, depth + 1 < TAPS);
        }
    Filters filters;
    load_filters(shared, step, filters);
    UNROLLED for (int m = 0; m < ROWS / 16; ++m)
        UNROLLED for (int n = 0; n < COLUMNS / 8; ++n) {
            if constexpr (CHANNELS_LAST) mma<BFLOAT>(sums[m][n], pixels[2 * m], pixels[2 * m + 1], filters[n]);
            else mma<BFLOAT>(sums[m][n], filters[2 * m], filters[2 * m + 1], pixels[n]);
        }
}

INLINE Pack<Element> rounded(const float (&values)[V]) {
    Pack<Element> pack;
    if constexpr (V == 1) narrow(pack.of[0], values[0]);
    else UNROLLED for (int v = 0; v < V; v += 2)
        pack.words.of[v / 2] = (BFLOAT ? floats_to_bfloats : floats_to_halves)(values[v], values[v + 1]);
    return pack;
}

INLINE void finish(const Arguments& a, const Geometry& g, const Shared& shared, const Tile& tile, int first_pixel,
                   int first_filter, const Sums& sums) {
    const float alpha = a.numbers[0].real, beta = a.numbers[1].real, coefficient = a.numbers[2].real;
    const Element* z = static_cast<const Element*>(a.arrays[RESIDUAL_AT]) + tile.image * g.y_image;
    Element* y = static_cast<Element*>(a.arrays[TARGET_AT]) + tile.image * g.y_image;
    UNROLLED for (int octet = 0; octet < ROWS / 8; ++octet)
        UNROLLED for (int nth = 0; nth < COLUMNS / 4; nth += V) {
            const int row = 8 * octet + lane() / 4, column = column_of(nth, lane() % 4);
            const int filter = CHANNELS_LAST ? column : row;
            const Pixel pixel(first_pixel, CHANNELS_LAST ? row : column);
            const bool exists = tile.has(g, pixel) && first_filter + filter < g.filters;
            const unsigned at = tile.offset_in_y(g, pixel, first_filter + filter);
            Pack<Element> residual = {};
            if (ADDS && exists) residual = load<Element, DENSE>(z + at, 0);
            Pack<float> bias = {};
            if (BIASED) bias = load<float, CHANNELS_LAST ? DENSE : SAME>(shared.bias, filter);
            float values[V];
            UNROLLED for (int v = 0; v < V; ++v) {
                const float sum = sums[octet / 2][(nth + v) / 2][octet % 2 * 2 + (nth + v) % 2];
                const float total = BIASED ? alpha * sum + bias[v] : alpha * sum;
                values[v] = activated(ADDS ? total + beta * residual[v] : total, coefficient);
            }
            const Pack<Element> result = rounded(values);
            if (exists) store<DENSE>(y + at, 0, 1, result);
        }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) run(const Arguments a, const Geometry g) {
    Shared& shared = *dynamic_shared<Shared>();
    const Share share(g);
    const auto fetch = [&](const Tile& tile, int buffer) { tile.start_copy_of_x(a, g, shared.x[buffer]); };
    const auto prepare = [&] { stage_filters(a, g, share.first_filter, shared); };
    share.sweep(g, fetch, prepare, [&](const Tile& tile, int buffer) {
        _Pragma("unroll 1") for (int first = warp() * PATCH; first < PIXELS; first += WARPS * PATCH) {
            const char* windows[PATCH / 8];
            UNROLLED for (int octet = 0; octet < PATCH / 8; ++octet) {
                const Pixel pixel(first, CHANNELS_LAST ? 8 * octet + lane() / 4 : column_of_line(octet, lane() / 4));
                windows[octet] = reinterpret_cast<const char*>(shared.x[buffer] + pixel.window_in_tile());
            }
            Sums sums = {};
            _Pragma("unroll (STEPS <= 12 ? 12 : 2)") for (int step = 0; step < PAIRED_STEPS; ++step)
                add_step<true>(shared, windows, step, sums);
            _Pragma("unroll (STEPS <= 12 ? 12 : 2)") for (int step = PAIRED_STEPS; step < STEPS; ++step)
                add_step<false>(shared, windows, step, sums);
            finish(a, g, shared, tile, first, share.first_filter, sums);
        }
    });
}
