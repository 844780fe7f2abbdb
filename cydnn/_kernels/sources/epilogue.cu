// y = f(sums + alpha2 * z + bias) for dense arrays, which are (sums, bias, y) or (sums, bias, z, y).
// The numbers are alpha2 and the activation's coefficient. Either input may be y.

struct Geometry {
    Whole vectors;
    Divider plane, channels;  // a channel's elements lie together in runs of `plane`
};

INLINE Index channel_of(const Geometry& g, Index at) {
    g.plane.take(at);
    return g.channels.take(at);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    if (thread_number() >= Index(g.vectors)) return;
    const Index at = thread_number() * V;
    Pack<Element> y = load<Element, DENSE>(a.arrays[0], at), z = {}, bias;
    if (RESIDUAL) z = load<Element, DENSE>(a.arrays[2], at);
    if (BIASES == STRIDED) {
        UNROLLED for (int v = 0; v < V; ++v) bias.of[v] = static_cast<const Element*>(a.arrays[1])[channel_of(g, at + v)];
    } else {
        bias = load<Element, Spacing(BIASES)>(a.arrays[1], channel_of(g, at));
    }
    UNROLLED for (int v = 0; v < V; ++v) {
        const Real sum = RESIDUAL ? y[v] + Real(a.numbers[0].real) * z[v] : y[v];
        narrow(y.of[v], activated(sum + bias[v], a.numbers[1].real));
    }
    store<DENSE>(a.arrays[RESIDUAL ? 3 : 2], at, 1, y);
}
