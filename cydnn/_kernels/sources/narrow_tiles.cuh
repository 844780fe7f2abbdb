// What the kernels for few input channels share: the tiles of x and y, and the order of the taps.
// See docs/narrow.md. The axes are depth, height and width. A row of x has LANES elements for each
// pixel, which are its channels in NHWC. In NCHW the channels are PLANES.

struct Geometry {
    int x_sizes[3], x_strides[3], plane_stride, x_image;  // along the width, in elements and not pixels
    int y_sizes[3], y_strides[3], filter_stride, y_image;
    int first[3];  // where the first tile of x starts
    int filters, w_first, w_channel_stride, w_cell_stride;
    int tile_count, splits, unused;
    Divider tiles[3], groups;
};

constexpr int BLOCK = 32 * WARPS, PIXELS = tile(0) * tile(1) * tile(2);
constexpr int RUN = window(2) * LANES, RUNS = PLANES * window(0) * window(1), TAPS = RUNS * RUN;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }

// A weight of one filter: its offset there, and that of the element under it in the tile of x.
// The PAIRS aligned pairs of each row of the window come first, and then the elements that are left.
struct Tap {
    int in_filter, in_tile;

    INLINE Tap(const Geometry& g, unsigned number) {
        constexpr unsigned PAIRED = 2 * PAIRS, SINGLE = RUN - PAIRED, LEAD = PAIRS ? PHASE % 2 : 0;
        unsigned run = 0, element = 0;
        number = minimum(number, unsigned(TAPS - 1));
        if constexpr (PAIRED > 0) run = number / PAIRED, element = LEAD + number % PAIRED;
        if constexpr (SINGLE > 0) {
            if (number >= RUNS * PAIRED) {
                number -= RUNS * PAIRED;
                run = number / SINGLE, element = number % SINGLE;
                if (element >= LEAD) element += PAIRED;
            }
        }
        const int plane = run / (window(0) * window(1)), z = run / window(1) % window(0), y = run % window(1);
        const int x = element / LANES, channel = element % LANES;
        const int cell = (z * window(1) + y) * window(2) + x;
        in_filter = g.w_first + cell * g.w_cell_stride + (plane + channel) * g.w_channel_stride;
        in_tile = plane * extent(0) * pitch(0) + z * dilation(0) * pitch(0) + y * dilation(1) * pitch(1)
                  + x * dilation(2) * LANES + channel + PHASE;
    }
};

// A pixel of a tile of y. SPAN pixels from `start` lie in one row, which lets the compiler share the divisions.
struct Pixel {
    int along[3];

    INLINE Pixel(unsigned start, unsigned further) {
        const unsigned number = start + further / SPAN * SPAN;
        along[0] = tile(0) > 1 ? number / (tile(1) * tile(2)) : 0;
        along[1] = number / tile(2) - along[0] * tile(1);
        along[2] = number % tile(2) + further % SPAN;
    }

    INLINE int window_in_tile() const {
        return along[0] * stride(0) * pitch(0) + along[1] * stride(1) * pitch(1) + along[2] * stride(2) * LANES;
    }
};

struct Tile {
    int start[3];
    Whole image;

    INLINE Tile(const Geometry& g, Index number) {
        UNROLLED for (int axis = 2; axis >= 0; --axis)
            start[axis] = axis < FLAT ? 0 : g.tiles[axis].take(number) * tile(axis);
        image = number;
    }

    INLINE bool has(const Geometry& g, const Pixel& pixel) const {
        bool exists = true;
        UNROLLED for (int axis = FLAT; axis < 3; ++axis) exists &= start[axis] + pixel.along[axis] < g.y_sizes[axis];
        return exists;
    }

    // From the start of the image.
    INLINE unsigned offset_in_y(const Geometry& g, const Pixel& pixel, unsigned filter) const {
        unsigned offset = CHANNELS_LAST ? filter : filter * g.filter_stride;
        UNROLLED for (int axis = FLAT; axis < 3; ++axis)
            offset += unsigned(start[axis] + pixel.along[axis]) * (axis == 2 && !CHANNELS_LAST ? 1 : g.y_strides[axis]);
        return offset;
    }

    // A vector of COPY elements is aligned, and lies wholly in the image or wholly in its padding.
    INLINE void start_copy_of_x(const Arguments& a, const Geometry& g, Element* to) const {
        using Vector = Words<2 * COPY>;
        constexpr unsigned ACROSS = extent(2) / COPY, VECTORS = PLANES * extent(0) * extent(1) * ACROSS;
        const Element* x = static_cast<const Element*>(a.arrays[0]) + image * g.x_image;
        _Pragma("unroll (COPY == 1 ? 8 : 1)") for (unsigned n = threadIdx.x; n < VECTORS; n += BLOCK) {
            const unsigned row = n / ACROSS, slice = row / extent(1), plane = slice / extent(0);
            const unsigned along[3] = {slice % extent(0), row % extent(1), n % ACROSS * COPY};
            unsigned offset = PLANES > 1 ? plane * g.plane_stride : 0;
            bool inside = true;
            UNROLLED for (int axis = FLAT; axis < 3; ++axis) {
                const unsigned place = g.first[axis] + start[axis] * stride(axis) * (axis == 2 ? LANES : 1) + along[axis];
                inside &= place < g.x_sizes[axis];
                offset += place * (axis == 2 ? 1 : g.x_strides[axis]);
            }
            start_copy(reinterpret_cast<Vector*>(to + slice * pitch(0) + along[1] * pitch(1) + along[2]),
                       reinterpret_cast<const Vector*>(x + (inside ? offset : 0)), inside);
        }
    }
};

// A block has FILTERS filters, and every `splits`th tile.
struct Share {
    Index split;
    int first_filter;

    INLINE Share(const Geometry& g) : split(blockIdx.x) { first_filter = g.groups.take(split) * FILTERS; }

    // Calls `use(tile, buffer)` for each, while what `fetch(tile, buffer)` copies for the next is under way.
    template <typename Fetch, typename Prepare, typename Use>
    INLINE void sweep(const Geometry& g, Fetch fetch, Prepare prepare, Use use) const {
        fetch(Tile(g, split), 0);
        prepare();
        for (int number = split, buffer = 0; number < g.tile_count; number += g.splits, buffer ^= 1) {
            finish_copies();
            __syncthreads();
            if (number + g.splits < g.tile_count) fetch(Tile(g, number + g.splits), buffer ^ 1);
            use(Tile(g, number), buffer);
        }
    }
};

INLINE unsigned word_of(Element low, Element high) { return low.bits | unsigned(high.bits) << 16; }

// Which halves of a word to keep.
INLINE unsigned mask_of(bool low, bool high) { return (low ? 0xFFFF : 0) | (high ? 0xFFFF0000 : 0); }
