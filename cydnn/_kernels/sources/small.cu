// A forward convolution of few pixels in NHWC, where latency counts for more than throughput. See
// docs/small.md. The arrays are x, w, the bias if BIASED, the residual if there is one, and y. The
// numbers are alpha, beta and the activation's coefficient.
//
// A block has PIXELS x FILTERS of y. Its warps share the depth of the product, in chunks of 32 channels.

struct Geometry {
    Whole pixels, filters, x_sizes[2];
    Divider y_sizes[2], groups;
};

constexpr int BLOCK = 32 * WARPS, CHUNKS_A_CELL = CHANNELS / 32, CHUNKS = window(0) * window(1) * CHUNKS_A_CELL;
constexpr int PITCH = FILTERS | 8, VECTORS = PIXELS * FILTERS / V, TURNS = (VECTORS + BLOCK - 1) / BLOCK;

using Sums = float[PIXELS / 16][FILTERS / 8][4];

// A pixel of y, by the corner of its window.
struct Window {
    int corner[2];
    unsigned offset;

    INLINE void place(const Geometry& g, Index pixel) {
        UNROLLED for (int axis = 1; axis >= 0; --axis) corner[axis] = g.y_sizes[axis].take(pixel) * stride(axis) - padding(axis);
        offset = ((pixel * unsigned(g.x_sizes[0]) + corner[0]) * unsigned(g.x_sizes[1]) + corner[1]) * CHANNELS;
    }

    INLINE Words<16> read(const Arguments& a, const Geometry& g, unsigned cell, unsigned channel) const {
        const unsigned down = cell / window(1) * dilation(0), across = cell % window(1) * dilation(1);
        const bool inside = corner[0] + down < unsigned(g.x_sizes[0]) && corner[1] + across < unsigned(g.x_sizes[1]);
        if ((padding(0) || padding(1)) && !inside) return {};
        return load<Element, DENSE, 8>(a.arrays[0], offset + (down * unsigned(g.x_sizes[1]) + across) * CHANNELS + channel).words;
    }
};

// A lane reads 8 neighbouring channels of each operand. They are not the depths that `mma` means, but any
// order will do that both share. Past the last pixel or filter, it reads the last again.
INLINE void multiply(const Arguments& a, const Geometry& g, unsigned first_pixel, unsigned first_filter, Sums& sums) {
    const unsigned warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, channel = threadIdx.x % 4 * 8;
    Window windows[PIXELS / 8];
    UNROLLED for (int m = 0; m < PIXELS / 8; ++m) windows[m].place(g, minimum(first_pixel + 8 * m + line, unsigned(g.pixels - 1)));
    _Pragma("unroll 1") for (int first = 0; first < CHUNKS; first += AHEAD * WARPS) {
        Words<16> pixels[AHEAD][PIXELS / 8] = {}, filters[AHEAD][FILTERS / 8] = {};
        UNROLLED for (int step = 0; step < AHEAD; ++step) {
            const unsigned chunk = first + step * WARPS + warp;
            if (CHUNKS % (AHEAD * WARPS) && chunk >= CHUNKS) continue;
            UNROLLED for (int n = 0; n < FILTERS / 8; ++n) {
                const unsigned filter = minimum(first_filter + 8 * n + line, unsigned(g.filters - 1));
                filters[step][n] = load<Element, DENSE, 8>(a.arrays[1], (filter * CHUNKS + chunk) * 32 + channel).words;
            }
            UNROLLED for (int m = 0; m < PIXELS / 8; ++m)
                pixels[step][m] = windows[m].read(a, g, chunk / CHUNKS_A_CELL, chunk % CHUNKS_A_CELL * 32 + channel);
        }
        __syncwarp();  // or the compiler would save registers, and wait for each read in turn
        UNROLLED for (int step = 0; step < AHEAD; ++step)
            UNROLLED for (int word = 0; word < 4; word += 2)
                UNROLLED for (int m = 0; m < PIXELS / 16; ++m)
                    UNROLLED for (int n = 0; n < FILTERS / 8; ++n)
                        mma<BFLOAT>(sums[m][n], pixels[step][2 * m].of + word, pixels[step][2 * m + 1].of + word, filters[step][n].of + word);
    }
}

// V neighbours in y, which one thread finishes. What it adds is read before the product, to save a wait.
struct Output {
    int in_block, in_y;
    bool exists;
    Pack<Element> bias, residual;

    INLINE void prepare(const Arguments& a, const Geometry& g, int first_pixel, int first_filter, unsigned number) {
        const int row = number / (FILTERS / V), column = number % (FILTERS / V) * V;
        exists = number < VECTORS && first_pixel + row < int(g.pixels) && first_filter + column < int(g.filters);
        in_block = row * PITCH + column, in_y = (first_pixel + row) * unsigned(g.filters) + first_filter + column;
        if (BIASED && exists) bias = load<Element, DENSE>(a.arrays[2], first_filter + column);
        if (ADDS && exists) residual = load<Element, DENSE>(a.arrays[RESIDUAL_AT], in_y);
    }

    INLINE void finish(const Arguments& a, const float* parts) const {
        const float alpha = a.numbers[0].real, beta = a.numbers[1].real, coefficient = a.numbers[2].real;
        float sums[V] = {};
        UNROLLED for (int warp = 0; warp < WARPS; ++warp) {
            const auto part = load<float, DENSE>(parts + warp * PIXELS * PITCH, in_block);
            UNROLLED for (int v = 0; v < V; ++v) sums[v] += part[v];
        }
        Pack<Element> y;
        UNROLLED for (int v = 0; v < V; ++v) {
            const float total = BIASED ? alpha * sums[v] + bias[v] : alpha * sums[v];
            narrow(y.of[v], activated(ADDS ? total + beta * residual[v] : total, coefficient));
        }
        store<DENSE>(a.arrays[TARGET_AT], in_y, 1, y);
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK, 1) run(const Arguments a, const Geometry g) {
    Index rest = blockIdx.x;
    const int first_filter = g.groups.take(rest) * FILTERS, first_pixel = rest * PIXELS;
    Output outputs[TURNS];
    UNROLLED for (int n = 0; n < TURNS; ++n) outputs[n].prepare(a, g, first_pixel, first_filter, n * BLOCK + threadIdx.x);
    Sums sums = {};
    multiply(a, g, first_pixel, first_filter, sums);

    float* parts = dynamic_shared<float>();
    float* mine = parts + (threadIdx.x / 32 * PIXELS + threadIdx.x % 32 / 4) * PITCH + threadIdx.x % 4 * 2;
    UNROLLED for (int m = 0; m < PIXELS / 8; ++m)
        UNROLLED for (int n = 0; n < FILTERS / 8; ++n) {
            Pack<float, 2> pair;
            UNROLLED for (int v = 0; v < 2; ++v) pair.of[v] = sums[m / 2][n][m % 2 * 2 + v];
            store<DENSE>(mine, 8 * (m * PITCH + n), 1, pair);
        }
    __syncthreads();
    UNROLLED for (int n = 0; n < TURNS; ++n) if (outputs[n].exists) outputs[n].finish(a, parts);
}
