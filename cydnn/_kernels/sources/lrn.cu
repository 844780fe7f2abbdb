// Local response normalisation of a dense array, or if BACKWARD its gradient. A thread computes V
// neighbouring channels of one pixel, from registers that also hold the channels around them.
// The window reaches BEHIND and AHEAD. The arrays are x, dy if BACKWARD, and the result.

struct Geometry {
    Whole threads, channels;
    Divider runs, pixels;
};

// The channels from `first - BEFORE` up to `first + V + AFTER` of a pixel, and 0 outside the array.
template <int BEFORE, int AFTER>
struct Channels {
    Real of[BEFORE + V + AFTER];

    INLINE Channels(const void* array, Offset pixel, int first, int count, Offset step) {
        constexpr int N = VECTORS ? V : 1;
        UNROLLED for (int c = -((BEFORE + N - 1) / N) * N; c < V + AFTER; c += N) {
            Pack<Element, N> pack = {};
            if (unsigned(first + c) < unsigned(count))
                pack = load<Element, DENSE, N>(array, pixel + (first + c) * step);
            UNROLLED for (int v = 0; v < N; ++v)
                if (c + v >= -BEFORE && c + v < V + AFTER) of[BEFORE + c + v] = pack[v];
        }
    }

    INLINE Real operator[](int c) const { return of[BEFORE + c]; }

    INLINE Real squares(int c) const {
        Real sum = 0;
        UNROLLED for (int j = -BEHIND; j <= AHEAD; ++j) sum += (*this)[c + j] * (*this)[c + j];
        return sum;
    }
};

INLINE float power(float base, float exponent) { return __powf(base, exponent); }
INLINE double power(double base, double exponent) { return pow(base, exponent); }

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    Index rest = thread_number();
    if (rest >= Index(g.threads)) return;
    const int count = g.channels;
    const Offset step = CHANNELS_LAST ? 1 : g.pixels.size;
    Offset pixel = CHANNELS_LAST ? 0 : g.pixels.take(rest);
    const int first = g.runs.take(rest) * V;
    pixel += Offset(rest) * count * step;
    const Real weight = a.numbers[0].real, beta = a.numbers[1].real, k = a.numbers[2].real;

    Pack<Element> result;
    constexpr int REACH = BEHIND + AHEAD;
    const Channels<BACKWARD ? REACH : BEHIND, BACKWARD ? REACH : AHEAD> x(
        a.arrays[0], pixel, first, count, step);
    if constexpr (BACKWARD) {
        const Channels<AHEAD, BEHIND> dy(a.arrays[1], pixel, first, count, step);
        Real direct[V], shared[REACH + V];
        UNROLLED for (int c = -AHEAD; c < V + BEHIND; ++c) {
            const Real base = k + weight * x.squares(c), scaled = dy[c] * power(base, -beta - 1);
            shared[AHEAD + c] = unsigned(first + c) < unsigned(count) ? scaled * x[c] : 0;
            if (c >= 0 && c < V) direct[c] = scaled * base;
        }
        UNROLLED for (int c = 0; c < V; ++c) {
            Real sum = 0;
            UNROLLED for (int j = 0; j <= REACH; ++j) sum += shared[c + j];
            narrow(result.of[c], direct[c] - 2 * weight * beta * x[c] * sum);
        }
    } else {
        UNROLLED for (int c = 0; c < V; ++c)
            narrow(result.of[c], x[c] * power(k + weight * x.squares(c), -beta));
    }

    Element* out = static_cast<Element*>(a.arrays[1 + BACKWARD]) + pixel + first * step;
    if (VECTORS) {
        store<DENSE>(out, 0, 1, result);
    } else {
        UNROLLED for (int c = 0; c < V; ++c) if (first + c < count) out[c * step] = result.of[c];
    }
}
