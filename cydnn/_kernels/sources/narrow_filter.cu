// The filter gradient of a convolution of few input channels, as a product of filters and taps whose depth
// is the pixels. The arrays are x, dy and dw, and the numbers alpha and beta.
//
// A warp has the block's filters and PATCH taps. The warps that cover the taps are a team, and the teams
// share a tile's pixels. Stage 0 leaves each block's sums in the workspace, and stage 1 adds them up.

constexpr int TEAM = (TAPS + PATCH - 1) / PATCH, TEAMS = WARPS / TEAM, WIDTH = TEAM * PATCH;
constexpr int DY_ROWS = CHANNELS_LAST ? PIXELS : FILTERS, DY_COLUMNS = CHANNELS_LAST ? FILTERS : PIXELS;

struct Shared {
    Element x[2][X_SIZE], dy[2][DY_ROWS][DY_COLUMNS + 8];
};

using Sums = float[FILTERS / 16][PATCH / 8][4];

INLINE void start_copy_of_dy(const Arguments& a, const Geometry& g, const Tile& tile, int first_filter,
                             Element (&to)[DY_ROWS][DY_COLUMNS + 8]) {
    using Vector = Words<2 * V>;
    constexpr unsigned ACROSS = DY_COLUMNS / V;
    const Element* dy = static_cast<const Element*>(a.arrays[1]) + tile.image * g.y_image;
    _Pragma("unroll (V == 1 ? 8 : 4)") for (unsigned n = threadIdx.x; n < DY_ROWS * ACROSS; n += BLOCK) {
        const unsigned row = n / ACROSS, column = n % ACROSS * V, number = CHANNELS_LAST ? row : column;
        const int filter = first_filter + (CHANNELS_LAST ? column : row);
        const Pixel pixel(number / SPAN * SPAN, number % SPAN);
        const bool exists = tile.has(g, pixel) && filter < g.filters;
        start_copy(reinterpret_cast<Vector*>(&to[row][column]),
                   reinterpret_cast<const Vector*>(dy + (exists ? tile.offset_in_y(g, pixel, filter) : 0)), exists);
    }
}

// Adds the products of 16 pixels.
INLINE void add_step(const Geometry& g, const Shared& shared, const Tile& tile, int buffer, int first_pixel,
                     const int (&taps)[PATCH / 8], Sums& sums) {
    unsigned inputs[PATCH / 8][2], filters[FILTERS / 8][2];
    UNROLLED for (int half = 0; half < 2; ++half) {
        const char* window = reinterpret_cast<const char*>(shared.x[buffer] + Pixel(first_pixel, 8 * half).window_in_tile());
        // Past the end of y, a zero of dy would not hide an infinity.
        const int further = 8 * half + lane() % 4 * 2;
        const bool has_first = tile.has(g, Pixel(first_pixel, further)), has_second = tile.has(g, Pixel(first_pixel, further + 1));
        const unsigned mask = RAGGED ? mask_of(has_first, has_second) : ~0u;
        UNROLLED for (int octet = 0; octet < PATCH / 8; ++octet) {
            const Element* input = reinterpret_cast<const Element*>(window + taps[octet]);
            inputs[octet][half] = mask & word_of(input[0], input[stride(2) * LANES]);
        }
    }
    UNROLLED for (int octet = 0; octet < FILTERS / 8; octet += 2) {
        const int filter = 8 * octet + (lane() & 8), pixel = first_pixel + lane() / 16 * 8, line = lane() % 8;
        const Element* row = CHANNELS_LAST ? &shared.dy[buffer][pixel + line][filter] : &shared.dy[buffer][filter + line][pixel];
        unsigned *upper = filters[octet], *lower = filters[octet + 1];
        load_matrices<CHANNELS_LAST>(row, upper[0], lower[0], upper[1], lower[1]);
        UNROLLED for (int n = 0; n < PATCH / 8; ++n) mma<BFLOAT>(sums[octet / 2][n], upper, lower, inputs[n]);
    }
}

// The teams add their sums in turn, in shared memory, and the last one leaves them in the workspace.
INLINE void leave(const Arguments& a, const Sums& sums) {
    constexpr int PITCH = WIDTH | 8;
    const int filter = lane() / 4, tap = warp() % TEAM * PATCH + lane() % 4 * 2;
    float* so_far = dynamic_shared<float>() + filter * PITCH + tap;
    float* total = reinterpret_cast<float*>(a.scratch) + (Whole(blockIdx.x) * FILTERS + filter) * WIDTH + tap;
    _Pragma("unroll 1") for (int team = 0; team < TEAMS; ++team) {
        __syncthreads();
        if (warp() / TEAM != team) continue;
        UNROLLED for (int octet = 0; octet < FILTERS / 8; ++octet)
            UNROLLED for (int n = 0; n < PATCH / 8; ++n) {
                Pack<float, 2> pair = {};
                if (team > 0) pair = load<float, DENSE, 2>(so_far, 8 * (octet * PITCH + n));
                UNROLLED for (int v = 0; v < 2; ++v) pair.of[v] += sums[octet / 2][n][octet % 2 * 2 + v];
                if (team < TEAMS - 1) store<DENSE>(so_far, 8 * (octet * PITCH + n), 1, pair);
                else store<DENSE>(total, 8 * (octet * WIDTH + n), 1, pair);
            }
    }
}

INLINE void multiply(const Arguments& a, const Geometry& g) {
    Shared& shared = *dynamic_shared<Shared>();
    const Share share(g);
    int taps[PATCH / 8];  // in bytes, for the first of the lane's two pixels
    Sums sums = {};
    const auto fetch = [&](const Tile& tile, int buffer) {
        tile.start_copy_of_x(a, g, shared.x[buffer]);
        start_copy_of_dy(a, g, tile, share.first_filter, shared.dy[buffer]);
    };
    const auto prepare = [&] {
        UNROLLED for (int octet = 0; octet < PATCH / 8; ++octet) {
            const Tap tap(g, warp() % TEAM * PATCH + 8 * octet + lane() / 4);
            taps[octet] = 2 * (tap.in_tile + lane() % 4 * 2 * stride(2) * LANES);
        }
    };
    share.sweep(g, fetch, prepare, [&](const Tile& tile, int buffer) {
        _Pragma("unroll (FILTERS * PATCH > 1024 ? 1 : 2)") for (int first = warp() / TEAM * 16; first < PIXELS; first += TEAMS * 16)
            add_step(g, shared, tile, buffer, first, taps, sums);
    });
    leave(a, sums);
}

// A warp adds up 8 weights, in two vectors.
INLINE void add_up(const Arguments& a, const Geometry& g) {
    const unsigned at = (blockIdx.x * WARPS + warp()) * 8 + lane() % 2 * 4, filter = at / WIDTH;
    if (filter >= g.filters) return;
    const float* partial = reinterpret_cast<const float*>(a.scratch) + at;
    float sums[4] = {};
    _Pragma("unroll 8") for (int split = lane() / 2; split < g.splits; split += 16) {
        const auto more = load<float, DENSE, 4>(partial + split * g.groups.size * FILTERS * WIDTH, 0);
        UNROLLED for (int v = 0; v < 4; ++v) sums[v] += more[v];
    }
    UNROLLED for (int v = 0; v < 4; ++v) {
        UNROLLED for (int distance = 2; distance < 32; distance *= 2) sums[v] += __shfl_xor_sync(~0u, sums[v], distance);
        const unsigned tap = at % WIDTH + v;
        if (lane() / 2 != v || tap >= TAPS) continue;
        Element& weight = static_cast<Element*>(a.arrays[2])[filter * TAPS + Tap(g, tap).in_filter];
        const float alpha = a.numbers[0].real, beta = a.numbers[1].real;
        narrow(weight, beta ? alpha * sums[v] + beta * widen(weight) : alpha * sums[v]);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT) run(const Arguments a, const Geometry g) {
    if (a.stage == 0) multiply(a, g);
    else add_up(a, g);
}
