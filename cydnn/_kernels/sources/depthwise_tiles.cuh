// What the depthwise kernels share: tiles in shared memory, and the walk over a thread's patch.
// docs/depthwise.md has the method. tuning/depthwise/programs.py gives the settings, from a `Tiling`.

enum Axis { CHANNEL, DEPTH, HEIGHT, WIDTH, AXES };
// Windows slide over the source. The target has one element for each window.
enum Side { SOURCE, TARGET };
constexpr int INNERMOST = CHANNELS_LAST ? CHANNEL : WIDTH;
constexpr int LANES = tile(CHANNEL) / V, TAPS = window(DEPTH) * window(HEIGHT) * window(WIDTH);

struct Images {
    Whole sizes[AXES], strides[AXES], image_stride;

    INLINE bool has(int axis, int place) const { return is_flat(axis) || unsigned(place) < unsigned(sizes[axis]); }
};

struct Geometry {
    Images images[2];
    Whole first[AXES];  // where the source's first tile starts, which is mostly in the padding
    Divider tiles_along[AXES];
    Whole tiles, splits;  // of one group of channels: its tiles, and the blocks that share them
    Whole flips;
    Divider adders;  // the threads that share a sum in the filter gradient's second stage
    Whole filter_first;  // whether the arrays start with (w, dy), and not with (x, w)
};

struct Point {
    int along[AXES];
    INLINE int& operator[](int axis) { return along[axis]; }
    INLINE int operator[](int axis) const { return along[axis]; }
};

INLINE constexpr int blocks(int count, int size) { return (count + size - 1) / size; }
INLINE constexpr int patches(int axis) { return tile(axis) / patch(axis); }
INLINE constexpr int chunks(int axis) { return blocks(window(axis), chunk(axis)); }
constexpr int PATCHES = patches(DEPTH) * patches(HEIGHT) * patches(WIDTH);
constexpr int CHUNKS = chunks(DEPTH) * chunks(HEIGHT) * chunks(WIDTH);

INLINE constexpr int extent(Side side, int axis) { return side == SOURCE ? source_extent(axis) : tile(axis); }
INLINE constexpr int pitch(Side side, int axis) { return side == SOURCE ? source_pitch(axis) : target_pitch(axis); }
INLINE constexpr int copiers(Side side, int axis) {
    return side == SOURCE ? source_copiers(axis) : target_copiers(axis);
}
INLINE constexpr int copy_width(Side side) { return side == SOURCE ? SOURCE_COPY : TARGET_COPY; }
INLINE constexpr int read_width(Side side) { return side == SOURCE ? SOURCE_READ : TARGET_READ; }
INLINE constexpr int unit(Side side, int axis) { return axis == INNERMOST ? copy_width(side) : 1; }
INLINE constexpr int sweep(Side side, int axis) { return copiers(side, axis) * unit(side, axis); }
INLINE constexpr int nth_from_inside(int n) { return CHANNELS_LAST ? (AXES - n) % AXES : WIDTH - n; }

// ---- Between global and shared memory

// A tile of the target: its image, and its first element.
struct Tile {
    Index image;
    Point origin;

    INLINE Tile(const Geometry& g, int first_channel, Index number) {
        origin[CHANNEL] = first_channel;
        UNROLLED for (int axis = WIDTH; axis > CHANNEL; --axis) {
            const Index n = is_flat(axis) ? 0 : g.tiles_along[axis].take(number);
            origin[axis] = n / spacing(axis) * (spacing(axis) * tile(axis)) + n % spacing(axis);
        }
        image = number;
    }
};

template <Side SIDE> using Vector = Words<copy_width(SIDE) * sizeof(Element)>;

// The threads form a box, which sweeps a tile. This is one thread's way along the N inner axes.
template <Side SIDE, int N, typename Move>
INLINE void sweep_axes(const Images& images, const Point& own, const Point& start, Element* shared, Element* global,
                       bool in_tile, bool in_array, Move move) {
    if constexpr (N == 0) {
        if (in_tile) move(reinterpret_cast<Vector<SIDE>*>(shared), reinterpret_cast<Vector<SIDE>*>(global), in_array);
    } else {
        constexpr int AXIS = nth_from_inside(N - 1), STEP = sweep(SIDE, AXIS), EXTENT = extent(SIDE, AXIS);
        const int stride = N == 1 ? 1 : images.strides[AXIS];
        UNROLLED for (int ahead = 0; ahead < EXTENT; ahead += STEP) {
            const bool fits = ahead + STEP <= EXTENT || own[AXIS] < EXTENT - ahead;
            const bool exists = STEP >= EXTENT || images.has(AXIS, start[AXIS] + ahead * spacing(AXIS));
            sweep_axes<SIDE, N - 1>(images, own, start, shared, global, in_tile & fits, in_array & exists, move);
            shared += STEP * pitch(SIDE, AXIS);
            global += Whole(stride) * (STEP * spacing(AXIS));
        }
    }
}

// Calls move(place in shared memory, place in the array, whether the array has it) for a tile's vectors.
template <Side SIDE, typename Move>
INLINE void for_each_vector(const Geometry& g, const Tile& at, void* array, Element* shared, Move move) {
    const Images& images = g.images[SIDE];
    Point own, start;
    unsigned rest = threadIdx.x;
    bool in_array = true;
    Element* global = static_cast<Element*>(array) + Whole(at.image) * unsigned(images.image_stride);
    UNROLLED for (int n = 0; n < AXES; ++n) {
        const int axis = nth_from_inside(n);
        own[axis] = rest % copiers(SIDE, axis) * unit(SIDE, axis);
        rest /= copiers(SIDE, axis);
        start[axis] = at.origin[axis];
        if (SIDE == SOURCE && axis != CHANNEL && !is_flat(axis))
            start[axis] = unsigned(start[axis]) / spread(axis) * step(axis) + int(g.first[axis]);
        start[axis] += own[axis] * spacing(axis);
        shared += own[axis] * pitch(SIDE, axis);
        global += Whole(start[axis]) * (n == 0 ? 1 : int(images.strides[axis]));
        // An axis that takes one step is tested here, once.
        if (sweep(SIDE, axis) >= extent(SIDE, axis)) in_array &= images.has(axis, start[axis]);
    }
    if (rest == 0) sweep_axes<SIDE, AXES>(images, own, start, shared, global, true, in_array, move);
}

// Starts to copy a tile to shared memory, with zeros for all that is outside the image.
template <Side SIDE>
INLINE void fetch(const Geometry& g, const Tile& at, void* array, Element* shared) {
    for_each_vector<SIDE>(g, at, array, shared, [](Vector<SIDE>* to, Vector<SIDE>* from, bool exists) {
        start_copy(to, from, exists);
    });
}

INLINE void write_back(const Geometry& g, const Tile& at, void* array, Element* shared) {
    for_each_vector<TARGET>(g, at, array, shared, [](Vector<TARGET>* from, Vector<TARGET>* to, bool exists) {
        const Vector<TARGET> vector = *from;
        if (exists) *to = vector;
    });
}

// ---- Between shared memory and registers

// Working on whole words takes one instruction for each element, or for each pair.
template <int N> INLINE float element(const Pack<float, N>& pack, int n) { return pack.of[n]; }
template <int N> INLINE float element(const Pack<Half, N>& pack, int n) {
    return half_to_float(pack.words.of[n / 2] >> n % 2 * 16);
}
template <int N> INLINE float element(const Pack<BFloat, N>& pack, int n) {
    const unsigned word = pack.words.of[n / 2];
    return __uint_as_float(n % 2 ? word & 0xFFFF0000 : word << 16);
}

INLINE unsigned word_of(Half, float low, float high) { return floats_to_halves(low, high); }
INLINE unsigned word_of(BFloat, float low, float high) { return floats_to_bfloats(low, high); }

template <typename T, int N>
INLINE Pack<T, N> rounded(const float* values) {
    Pack<T, N> pack;
    if constexpr (sizeof(T) == 2 && N > 1) {
        UNROLLED for (int n = 0; n < N; n += 2) pack.words.of[n / 2] = word_of(T{}, values[n], values[n + 1]);
    } else {
        UNROLLED for (int n = 0; n < N; ++n) narrow(pack.of[n], values[n]);
    }
    return pack;
}

// COUNT pixels that follow one another along the width, with V channels each.
template <Side SIDE, int COUNT>
struct Row {
    static constexpr int N = read_width(SIDE), PACKS = blocks(COUNT * V, N);
    static constexpr int APART = CHANNELS_LAST ? pitch(SIDE, WIDTH) : N;
    float of[PACKS * N];

    INLINE void read(const Element* first, int depth, int height) {
        first += depth * pitch(SIDE, DEPTH) + height * pitch(SIDE, HEIGHT);
        UNROLLED for (int p = 0; p < PACKS; ++p) {
            const auto pack = load<Element, DENSE, N>(first, p * APART);
            UNROLLED for (int n = 0; n < N; ++n) of[p * N + n] = element(pack, n);
        }
    }

    INLINE void write(Element* first, int depth, int height) const {
        first += depth * pitch(SIDE, DEPTH) + height * pitch(SIDE, HEIGHT);
        UNROLLED for (int p = 0; p < PACKS; ++p) store<DENSE>(first, p * APART, 1, rounded<Element, N>(of + p * N));
    }
};

// ---- A thread's work

// A lane is V channels. The TEAM threads of a lane share the patches of a tile.
struct Worker {
    int lane, member, crew;

    INLINE Worker() {
        const unsigned n = threadIdx.x;
        lane = CHANNELS_LAST ? n % LANES : n / TEAM % LANES;
        member = CHANNELS_LAST ? n / LANES % TEAM : n % TEAM;
        crew = n / (LANES * TEAM);
    }
};

// Where the patch with this number starts in its tile, and the chunk with this number in the window.
INLINE Point patch_start(int lane, unsigned n) {
    const unsigned row = n / patches(WIDTH);
    return {lane * V, int(row / patches(HEIGHT) * patch(DEPTH)), int(row % patches(HEIGHT) * patch(HEIGHT)),
            int(n % patches(WIDTH) * patch(WIDTH))};
}

INLINE Point chunk_start(unsigned n) {
    const unsigned row = n / chunks(WIDTH);
    return {0, int(row / chunks(HEIGHT) * chunk(DEPTH)), int(row % chunks(HEIGHT) * chunk(HEIGHT)),
            int(n % chunks(WIDTH) * chunk(WIDTH))};
}

INLINE int target_offset(const Point& place) {
    int offset = 0;
    UNROLLED for (int axis = 0; axis < AXES; ++axis) offset += place[axis] * pitch(TARGET, axis);
    return offset;
}

INLINE int source_offset(const Point& place, const Point& tap) {
    int offset = 0;
    UNROLLED for (int axis = 0; axis < AXES; ++axis)
        offset += unsigned(place[axis] * step(axis) + tap[axis] * dilation(axis)) / spread(axis) * pitch(SOURCE, axis);
    return offset;
}

// Element t of a patch meets tap k of a chunk at position(t, k) / spread, if that leaves no remainder.
INLINE constexpr int position(int axis, int t, int k) { return t * step(axis) + k * dilation(axis) + phase(axis); }
INLINE constexpr int span(int axis) {
    return (position(axis, patch(axis) - 1, chunk(axis) - 1) + spread(axis)) / spread(axis);
}

// The tap by which element t of a patch meets element i of the source, or -1.
INLINE constexpr int tap_between(int axis, int t, int i) {
    const int gap = i * spread(axis) - position(axis, t, 0);
    return gap >= 0 && gap % dilation(axis) == 0 && gap / dilation(axis) < chunk(axis) ? gap / dilation(axis) : -1;
}

using SourceRow = Row<SOURCE, (span(WIDTH) > 0 ? span(WIDTH) : 1)>;
using TargetRow = Row<TARGET, patch(WIDTH)>;

// Reads each row of the source under a patch once, and calls meet(row, t_depth, t_height, k_depth,
// k_height) for each row t of the patch and row k of the chunk that it joins. All of this unrolls.
template <typename Meet>
INLINE void for_each_meeting(const Element* source, Meet meet) {
    UNROLLED for (int depth = 0; depth < span(DEPTH); ++depth)
        UNROLLED for (int height = 0; height < span(HEIGHT); ++height) {
            SourceRow row;
            row.read(source, depth, height);
            UNROLLED for (int td = 0; td < patch(DEPTH); ++td)
                UNROLLED for (int th = 0; th < patch(HEIGHT); ++th) {
                    const int kd = tap_between(DEPTH, td, depth), kh = tap_between(HEIGHT, th, height);
                    if (kd >= 0 && kh >= 0) meet(row, td, th, kd, kh);
                }
        }
}
