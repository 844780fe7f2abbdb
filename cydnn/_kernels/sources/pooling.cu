// Max pooling of a dense array over three axes, which records each window's choice; or if BACKWARD
// its gradient from those choices. A thread computes V channels. Unless CHANNELS_LAST, RUN
// neighbouring pixels of x move in one instruction.
//
// A Choice is the position in x's image if POSITIONS, and else the smaller position in the window.
// Forward, the arrays are x, the choices if CHOICES, and y if VALUES. Backward: dy, the choices and dx.

struct Geometry {
    Whole threads, channels, x_pixels, y_pixels;
    Divider runs, x_sizes[3], y_sizes[3], boxes[3];
};

constexpr Spacing SPACING = CHANNELS_LAST ? DENSE : STRIDED;

struct Place {
    int along[3];
    Offset image, channel;

    INLINE Place(const Geometry& g, const Divider (&sizes)[3]) {
        Index rest = thread_number();
        if (CHANNELS_LAST) channel = g.runs.take(rest) * V;
        UNROLLED for (int axis = 2; axis >= 0; --axis) along[axis] = axis < FLAT ? 0 : sizes[axis].take(rest);
        if (!CHANNELS_LAST) channel = g.runs.take(rest) * V;
        image = rest;
    }

    INLINE Offset offset(const Geometry& g, Offset pixels, Offset pixel) const {
        const Offset channels = g.channels;
        return CHANNELS_LAST ? (image * pixels + pixel) * channels + channel
                             : (image * channels + channel) * pixels + pixel;
    }
};

INLINE Offset pixel_at(const int (&along)[3], const Divider (&sizes)[3]) {
    return (Offset(along[0]) * Offset(sizes[1].size) + along[1]) * Offset(sizes[2].size) + along[2];
}

INLINE int tap_at(const int (&tap)[3]) { return (tap[0] * window(1) + tap[1]) * window(2) + tap[2]; }

// The position along an axis of the `number`th cell of a box.
template <typename Sizes>
INLINE constexpr int digit(int number, int axis, Sizes size) {
    return number / (axis < 1 ? size(1) : 1) / (axis < 2 ? size(2) : 1) % size(axis);
}

INLINE void choose(const Arguments& a, const Geometry& g) {
    constexpr int TAPS = window(0) * window(1) * window(2), BATCH = TAPS <= 9 ? TAPS : 1;
    constexpr bool IN_RUNS = !CHANNELS_LAST && BATCH == TAPS && dilation(2) == 1;
    const Place place(g, g.y_sizes);
    int start[3], tap[3], along[3];
    UNROLLED for (int axis = 0; axis < 3; ++axis) {
        start[axis] = place.along[axis] * stride(axis) - padding(axis);
        tap[axis] = start[axis] < 0 ? (dilation(axis) - 1 - start[axis]) / dilation(axis) : 0;
        along[axis] = start[axis] + tap[axis] * dilation(axis);
    }
    Real best[V];
    Offset choice[V];
    UNROLLED for (int v = 0; v < V; ++v)
        best[v] = -infinity(), choice[v] = POSITIONS ? pixel_at(along, g.x_sizes) : tap_at(tap);

    for (int first = 0; first < TAPS; first += BATCH) {
        Pack<Element> values[BATCH];
        Offset names[BATCH];
        UNROLLED for (int t = 0; t < BATCH; ++t)
            UNROLLED for (int v = 0; v < V; ++v) narrow(values[t].of[v], -infinity());
        UNROLLED for (int t = 0; t < BATCH; ++t) {
            bool inside = true;
            UNROLLED for (int axis = 0; axis < 3; ++axis) {
                along[axis] = start[axis] + digit(first + t, axis, window) * dilation(axis);
                inside &= axis < FLAT || unsigned(along[axis]) < unsigned(g.x_sizes[axis].size);
            }
            const Offset pixel = inside ? pixel_at(along, g.x_sizes) : 0;
            names[t] = POSITIONS ? pixel : first + t;
            const Offset at = place.offset(g, g.x_pixels, pixel);
            const int across = digit(t, 2, window), lag = unsigned(across - padding(2)) % RUN;
            if (IN_RUNS && across >= lag && across - lag + RUN <= window(2)) {
                if (inside && !lag) UNROLLED for (int v = 0; v < V; ++v) {
                    const auto run = load<Element, DENSE, RUN>(a.arrays[0], at + v * Offset(g.x_pixels));
                    UNROLLED for (int r = 0; r < RUN; ++r) values[t + r].of[v] = run.of[r];
                }
            } else if (inside) {
                values[t] = load<Element, SPACING>(a.arrays[0], at, g.x_pixels);
            }
        }
        UNROLLED for (int t = 0; t < BATCH; ++t)
            UNROLLED for (int v = 0; v < V; ++v) {
                const Real x = values[t][v];
                if (x > best[v] || x != x) best[v] = x, choice[v] = names[t];
            }
    }

    const Offset at = place.offset(g, g.y_pixels, pixel_at(place.along, g.y_sizes));
    Pack<Choice> choices;
    Pack<Element> y;
    UNROLLED for (int v = 0; v < V; ++v) choices.of[v] = choice[v], narrow(y.of[v], best[v]);
    if (CHOICES) store<SPACING>(a.arrays[1], at, g.y_pixels, choices);
    if (VALUES) store<SPACING>(a.arrays[CHOICES ? 2 : 1], at, g.y_pixels, y);
}

// Backward, a thread has a box of pixels as large as the stride. They share their windows, and each
// pixel's place in each of those is known to the compiler.
INLINE constexpr int behind(int axis) {
    return (dilation(axis) * (window(axis) - 1) - padding(axis)) / stride(axis);
}
INLINE constexpr int cover(int axis) { return behind(axis) + (stride(axis) - 1 + padding(axis)) / stride(axis) + 1; }

// A window's gradient and choices, or zeros if it lies outside y.
struct Source {
    Pack<Element> dy = {};
    Pack<Choice> choices = {};

    INLINE void read(const Arguments& a, const Geometry& g, const Place& box, int number) {
        int along[3];
        bool exists = true;
        UNROLLED for (int axis = 0; axis < 3; ++axis) {
            along[axis] = box.along[axis] - behind(axis) + digit(number, axis, cover);
            exists &= axis < FLAT || unsigned(along[axis]) < unsigned(g.y_sizes[axis].size);
        }
        if (!exists) return;
        const Offset at = box.offset(g, g.y_pixels, pixel_at(along, g.y_sizes));
        dy = load<Element, SPACING>(a.arrays[0], at, g.y_pixels);
        choices = load<Choice, SPACING>(a.arrays[1], at, g.y_pixels);
        if (POSITIONS) UNROLLED for (int v = 0; v < V; ++v) within(a, choices[v], 0, g.x_pixels, true);
    }
};

INLINE void collect(const Arguments& a, const Geometry& g) {
    constexpr int WINDOWS = cover(0) * cover(1) * cover(2), CELLS = stride(0) * stride(1) * stride(2);
    constexpr bool HELD = WINDOWS <= 9 && CELLS <= 9;
    const Place box(g, g.boxes);
    Source sources[HELD ? WINDOWS : 1];
    UNROLLED for (int w = 0; w < (HELD ? WINDOWS : 0); ++w) sources[w].read(a, g, box, w);

    Pack<Element, RUN> runs[V];
    _Pragma("unroll (HELD ? CELLS : 1)") for (int cell = 0; cell < CELLS; ++cell) {
        int along[3];
        bool exists = true;
        UNROLLED for (int axis = 0; axis < 3; ++axis) {
            along[axis] = box.along[axis] * stride(axis) + digit(cell, axis, stride);
            exists &= axis < FLAT || along[axis] < int(g.x_sizes[axis].size);
        }
        if (!exists) continue;
        const Offset pixel = pixel_at(along, g.x_sizes);
        Real sum[V] = {};
        _Pragma("unroll (HELD ? WINDOWS : 1)") for (int w = 0; w < WINDOWS; ++w) {
            int tap[3];
            bool holds = true;
            UNROLLED for (int axis = 0; axis < 3; ++axis) {
                const int start = (digit(w, axis, cover) - behind(axis)) * stride(axis) - padding(axis);
                const int depth = digit(cell, axis, stride) - start;
                tap[axis] = depth / dilation(axis);
                holds &= depth >= 0 && depth % dilation(axis) == 0 && tap[axis] < window(axis);
            }
            if (!holds) continue;
            Source source = sources[HELD ? w : 0];
            if (!HELD) source.read(a, g, box, w);
            const Choice name = POSITIONS ? pixel : tap_at(tap);
            UNROLLED for (int v = 0; v < V; ++v) if (source.choices[v] == name) sum[v] += source.dy[v];
        }
        const Offset at = box.offset(g, g.x_pixels, pixel);
        if (CHANNELS_LAST) {
            Pack<Element> dx;
            UNROLLED for (int v = 0; v < V; ++v) narrow(dx.of[v], sum[v]);
            store<DENSE>(a.arrays[2], at, 1, dx);
            continue;
        }
        UNROLLED for (int v = 0; v < V; ++v) {
            narrow(runs[v].of[cell % RUN], sum[v]);
            if (cell % RUN == RUN - 1) store<DENSE>(a.arrays[2], at + v * Offset(g.x_pixels) - (RUN - 1), 1, runs[v]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    if (thread_number() >= Index(g.threads)) return;
    if constexpr (BACKWARD) collect(a, g);
    else choose(a, g);
}
