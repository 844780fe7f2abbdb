// Every pass of batch normalisation, on packed tensors. tuning/batch_norm/ gives the settings.
//
// A pass sums two terms over each channel, makes a `Line` of the sums, and applies it to each element.
// Blocks that have whole channels do all that in one launch. Otherwise the first launch leaves partial
// sums in the scratch, and they are merged in a fixed order, so that every run gives the same bits.
//
// In PLANES, a block has one channel, and its threads take the vectors that cover its images. If not,
// the tensor is a matrix, and a thread takes the same V columns of many rows. RAGGED means that a
// vector may reach past an image or the tensor. Nothing outside the tensor is touched.

constexpr int K = PLANES ? 1 : V;  // the channels that a thread has
constexpr bool SUMS = TRAINING || BACKWARD;
constexpr bool READS_X = TRAINING || !BACKWARD;  // where the line is applied

enum Array { X, DY, ADDED, OUT, DZ, MASK, SCALE, BIAS, MEAN, SPREAD, FIRST_KEPT, SECOND_KEPT };
enum Number { EPSILON, ALPHA, BETA, NEW_WEIGHT, OLD_WEIGHT, COEFFICIENT };

struct Geometry {
    Whole elements, count;  // in all, and in a channel
    Whole width;            // of a row
    Whole positions;        // the rows, or in PLANES a channel's vectors
    Whole lanes_log2;       // of the threads that lie side by side
    Whole summing_splits, applying_splits;  // the blocks that share a tile
    Whole launches;
    Whole partial_sums, merging_lanes_log2, lines_offset;  // the first is for each channel
    Whole parameter_step;
    Divider tiles, channels, inner, vectors_per_plane, neighbours, interleaved;
};

struct alignas(16) Sums { double first, second; };

// out = (x - centre) * slope + offset + gain * dy
struct alignas(16) Line { Real centre, slope, offset, gain; };

// A vector, of which the elements from `low` to before `high` belong to the thread.
struct Slot {
    Offset at, number;
    int low, high;

    INLINE bool exists() const { return high > 0; }
    INLINE bool has(int v) const { return !RAGGED || (low <= v && v < high); }
};

using Vector = Pack<Element>;

// All that a thread loads before it uses any of it.
struct Batch {
    Slot slots[DEPTH];
    Vector x[DEPTH], dy[DEPTH], added[DEPTH];
    unsigned mask[DEPTH];
};

struct Block {
    const Arguments& a;
    const Geometry& g;
    Index tile, split, splits;
    int lanes_log2;

    INLINE Block(const Arguments& a, const Geometry& g, Index number, Whole splits)
        : a(a), g(g), splits(splits), lanes_log2(PLANES ? 0 : g.lanes_log2) {
        tile = g.tiles.take(number);
        split = number;
    }

    template <typename T = Real> INLINE T* array(Array which) const { return static_cast<T*>(a.arrays[which]); }
    INLINE double number(Number which) const { return a.numbers[which].real; }
    INLINE Sums* partial_sums() const { return reinterpret_cast<Sums*>(a.scratch); }
    INLINE Line* merged_lines() const { return reinterpret_cast<Line*>(a.scratch + g.lines_offset); }

    // The block's columns are numbered so that neighbouring lanes use neighbouring shared memory.
    INLINE int lane() const { return threadIdx.x & ((1 << lanes_log2) - 1); }
    INLINE int entry(int k) const { return (k << lanes_log2) + lane(); }
    INLINE Index column(int entry) const {
        return ((tile << lanes_log2) + (entry & ((1 << lanes_log2) - 1))) * K + (entry >> lanes_log2);
    }
    INLINE Index columns() const { return PLANES ? g.channels.size : g.width; }
    INLINE Index channel_of(Index column) const {
        if (PLANES) return column;
        g.inner.take(column);
        return g.channels.take(column);
    }

    // The blocks of a tile take turns, so that together they sweep memory from one end to the other.
    INLINE Index rows() const { return blockDim.x >> lanes_log2; }
    INLINE Offset first_position() const { return split * rows() * DEPTH + (threadIdx.x >> lanes_log2); }
    INLINE Offset step() const { return splits * rows() * DEPTH; }

    INLINE Slot slot(Index position) const {
        Slot s{0, 0, 0, 0};
        if (position >= Index(g.positions)) return s;
        Offset start, end;
        if (PLANES) {
            const Index vector = g.vectors_per_plane.take(position);
            const Index plane = position * Index(g.channels.size) + tile;
            start = plane * Index(g.inner.size), end = start + Offset(g.inner.size);
            s.at = (RAGGED ? start & -V : start) + vector * V;
            s.number = plane * Index(g.vectors_per_plane.size) + vector;
        } else {
            if (column(lane()) >= columns()) return s;
            s.at = start = position * Index(g.width) + column(lane()), end = g.elements;
            s.number = Index(s.at) / V;
        }
        s.low = start - s.at < 0 ? 0 : start - s.at;
        s.high = !RAGGED || end - s.at > V ? V : end - s.at;
        return s;
    }

    INLINE Vector read(Array which, const Slot& s) const {
        if (ALIGNED && (!RAGGED || s.at + V <= Offset(g.elements))) return load<Element, DENSE>(a.arrays[which], s.at);
        Vector vector{};
        UNROLLED for (int v = 0; v < V; ++v)
            if (s.has(v)) vector.of[v] = array<Element>(which)[s.at + v];
        return vector;
    }

    INLINE void write(Array which, const Slot& s, const Vector& vector) const {
        if (ALIGNED && s.has(0) && s.has(V - 1)) return store<DENSE>(a.arrays[which], s.at, 1, vector);
        UNROLLED for (int v = 0; v < V; ++v)
            if (s.has(v)) array<Element>(which)[s.at + v] = vector.of[v];
    }

    INLINE Batch fetch(Offset position, bool to_apply) const {
        Batch batch{};
        UNROLLED for (int d = 0; d < DEPTH; ++d) {
            const Slot s = batch.slots[d] = slot(position + d * rows());
            if (!s.exists()) continue;
            if (READS_X || !to_apply) batch.x[d] = read(X, s);
            if (BACKWARD) batch.dy[d] = read(DY, s);
            if (BACKWARD && MASKS) batch.mask[d] = array<unsigned char>(MASK)[s.number];
            if (ADDS && to_apply) batch.added[d] = read(ADDED, s);
        }
        return batch;
    }

    static INLINE Real gradient(const Batch& batch, int d, int v) {
        return !MASKS || batch.mask[d] >> v & 1 ? batch.dy[d][v] : 0;
    }

    // Parameters of each activation are in NCHW's order, even for a tensor that is in NHWC's.
    INLINE Index parameter_of(Index channel) const {
        const Index within = g.interleaved.take(channel);
        return within * Index(g.parameter_step) + channel;
    }

    // The forward sums are of distances from this, so a large mean does not cancel the variance's digits.
    INLINE double origin(Index channel) const { return widen(array<Element>(X)[channel * Index(g.inner.size)]); }

    // Forward, of x - origin and its square. Backward, of dy and dy * (x - mean).
    INLINE void sum_own(Sums (&sums)[K]) const {
        Real centre[K] = {}, first[K] = {}, second[K] = {};
        double origins[K] = {};
        int counts[K] = {};
        const Slot opening = slot(first_position());
        UNROLLED for (int k = 0; k < K; ++k) {
            if (column(entry(k)) >= columns()) continue;
            const Index channel = channel_of(column(entry(k)));
            if (BACKWARD) {
                centre[k] = array(MEAN)[parameter_of(channel)];
            } else {  // An origin that is an outlier would cost digits in Real, so each thread has its own.
                centre[k] = origins[k] = origin(channel);
                if (opening.low + k < opening.high) centre[k] = widen(array<Element>(X)[opening.at + opening.low + k]);
            }
        }
        for (Index position = first_position(); position < Index(g.positions); position += step()) {
            const Batch batch = fetch(position, false);
            UNROLLED for (int d = 0; d < DEPTH; ++d) {
                if (!batch.slots[d].exists()) continue;
                UNROLLED for (int v = 0; v < V; ++v) {
                    const int k = v % K;
                    const bool has = batch.slots[d].has(v);
                    const Real distance = has ? batch.x[d][v] - centre[k] : 0;
                    const Real term = !BACKWARD ? distance : has ? gradient(batch, d, v) : 0;
                    first[k] += term, second[k] += term * distance, counts[k] += has;
                }
            }
        }
        UNROLLED for (int k = 0; k < K; ++k) {
            sums[k] = {first[k], second[k]};
            if (BACKWARD) continue;
            const double shift = centre[k] - origins[k];
            sums[k].first += counts[k] * shift;
            sums[k].second += (first[k] + sums[k].first) * shift;
        }
    }

    // Leaves each warp's sums in shared memory, after the room for the lines. A barrier must follow.
    template <int COUNT>
    INLINE void share(Sums (&sums)[COUNT]) const {
        for (int distance = 16; distance >> lanes_log2; distance /= 2) {
            UNROLLED for (int k = 0; k < COUNT; ++k) {
                sums[k].first += __shfl_xor_sync(~0u, sums[k].first, distance);
                sums[k].second += __shfl_xor_sync(~0u, sums[k].second, distance);
            }
        }
        if (threadIdx.x % 32 >> lanes_log2) return;
        UNROLLED for (int k = 0; k < COUNT; ++k) shared_sums(threadIdx.x / 32, COUNT)[entry(k)] = sums[k];
    }

    INLINE Line* shared_lines() const { return dynamic_shared<Line>(); }
    INLINE Sums* shared_sums(int warp, int count) const {
        return reinterpret_cast<Sums*>(shared_lines() + (count << lanes_log2)) + (warp * count << lanes_log2);
    }

    INLINE Sums total(int entry, int count) const {
        Sums sums{};
        for (int warp = 0; warp < blockDim.x / 32; ++warp) {
            const Sums part = shared_sums(warp, count)[entry];
            sums.first += part.first, sums.second += part.second;
        }
        return sums;
    }

    // A channel's partial sums lie in runs of `neighbours`, one for each split and each row of a fold.
    INLINE void share_partial_sums(Index channel) const {
        Sums sums[1] = {};
        for (Index n = threadIdx.x >> lanes_log2; n < Index(g.partial_sums) && channel < Index(g.channels.size); n += rows()) {
            Index run = n;
            const Index within = g.neighbours.take(run);
            const Sums part = partial_sums()[(Whole(run) * g.channels.size + channel) * g.neighbours.size + within];
            sums[0].first += part.first, sums[0].second += part.second;
        }
        share(sums);
    }

    INLINE Real kept_before(Array which, Index at) const {
        return array(which) && number(OLD_WEIGHT) != 0 ? array(which)[at] : 0;
    }

    INLINE void keep(Array which, Index at, double value, Real before) const {
        if (array(which)) array(which)[at] = number(NEW_WEIGHT) * value + number(OLD_WEIGHT) * before;
    }

    // One thread for each channel `reports`: it writes the statistics, or the parameters' gradients.
    INLINE Line line_of(Index channel, Sums sums, bool reports) const {
        const Index at = parameter_of(channel);
        const Real alpha = number(ALPHA), scale = alpha * (array(SCALE) ? array(SCALE)[at] : 1);
        const Real bias = !BACKWARD && array(BIAS) ? alpha * array(BIAS)[at] : 0;
        // Every load comes before the first store, so that the block waits for memory only once.
        const Real first = reports ? kept_before(FIRST_KEPT, at) : 0, second = reports ? kept_before(SECOND_KEPT, at) : 0;
        const double share = 1 / double(g.count);
        if (TRAINING && !BACKWARD) {
            const double distance = sums.first * share, mean = origin(channel) + distance;
            const double variance = maximum(sums.second * share - distance * distance, 0.0);
            const double inverse_deviation = rsqrt(variance + number(EPSILON)), slope = scale * inverse_deviation;
            if (reports) {
                array(MEAN)[at] = mean, array(SPREAD)[at] = inverse_deviation;
                keep(FIRST_KEPT, at, mean, first);
                keep(SECOND_KEPT, at, variance * g.count / (g.count - 1), second);
            }
            return {Real(mean), Real(slope), Real(bias + (Real(mean) - mean) * slope), 0};
        }
        const Real mean = array(MEAN)[at], spread = array(SPREAD)[at];
        const Real inverse_deviation = TRAINING ? spread : rsqrt(spread + Real(number(EPSILON)));
        const Real gain = scale * inverse_deviation;
        if (!BACKWARD) return {mean, gain, bias, 0};
        const double dscale = sums.second * inverse_deviation, dbias = sums.first;
        if (reports) keep(FIRST_KEPT, at, dscale, first), keep(SECOND_KEPT, at, dbias, second);
        return {mean, Real(-dscale * share * gain * inverse_deviation), Real(-dbias * share * gain), gain};
    }

    INLINE void apply(const Batch& batch, const Line (&lines)[K]) const {
        const Real beta = number(BETA), coefficient = number(COEFFICIENT);
        UNROLLED for (int d = 0; d < DEPTH; ++d) {
            const Slot& s = batch.slots[d];
            if (!s.exists()) continue;
            Vector out, dz;
            unsigned mask = 0;
            UNROLLED for (int v = 0; v < V; ++v) {
                const Line& line = lines[v % K];
                Real value = READS_X ? (batch.x[d][v] - line.centre) * line.slope + line.offset : 0;
                if (BACKWARD) value += line.gain * gradient(batch, d, v);
                if (ADDS) value += beta * batch.added[d][v];
                mask |= (value > 0) << v;
                narrow(out.of[v], BACKWARD ? value : activated(value, coefficient));
                dz.of[v] = !MASKS || batch.mask[d] >> v & 1 ? batch.dy[d].of[v] : Element{};
            }
            write(OUT, s, out);
            if (BACKWARD && array(DZ)) write(DZ, s, dz);
            if (!BACKWARD && MASKS) array<unsigned char>(MASK)[s.number] = mask;
        }
    }
};

INLINE void leave_partial_sums(const Block& block) {
    Sums sums[K];
    block.sum_own(sums);
    block.share(sums);
    __syncthreads();
    for (int entry = threadIdx.x; entry < K << block.lanes_log2; entry += blockDim.x)
        if (block.column(entry) < block.columns())
            block.partial_sums()[Whole(block.split) * block.columns() + block.column(entry)] = block.total(entry, K);
}

INLINE void merge(Block block) {
    block.lanes_log2 = block.g.merging_lanes_log2;
    const Index channel = (Index(blockIdx.x) << block.lanes_log2) + block.lane();
    block.share_partial_sums(channel);
    __syncthreads();
    if (threadIdx.x == block.lane() && channel < Index(block.g.channels.size))
        block.merged_lines()[channel] = block.line_of(channel, block.total(block.lane(), 1), true);
}

// It runs from the end to the start, where the sums' last reads are still in the cache.
INLINE void finish(const Block& block) {
    const Geometry& g = block.g;
    const bool is_merged = SUMS && !PLANES && g.launches == 3;
    if (SUMS && g.launches == 1) {
        Sums sums[K];
        block.sum_own(sums);
        block.share(sums);
    } else if (SUMS && PLANES) {
        block.share_partial_sums(block.tile);
    }
    Offset position = block.first_position();
    if (position + block.step() < Offset(g.positions))
        position += Index(g.positions - 1 - position) / block.step() * block.step();
    Batch batch = block.fetch(position, true);
    if (SUMS) __syncthreads();
    for (int entry = threadIdx.x; entry < K << block.lanes_log2; entry += blockDim.x) {
        if (block.column(entry) >= block.columns()) continue;
        const Index channel = block.channel_of(block.column(entry));
        block.shared_lines()[entry] = is_merged ? block.merged_lines()[channel]
            : block.line_of(channel, SUMS ? block.total(entry, K) : Sums{}, SUMS && block.split == 0);
    }
    __syncthreads();
    Line lines[K];
    UNROLLED for (int k = 0; k < K; ++k) lines[k] = block.shared_lines()[block.entry(k)];
    for (;;) {
        block.apply(batch, lines);
        if ((position -= block.step()) < 0) return;
        batch = block.fetch(position, true);
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) run(const Arguments a, const Geometry g) {
    if (!SUMS || a.stage == g.launches - 1) {
        finish(Block(a, g, SUMS ? gridDim.x - 1 - blockIdx.x : blockIdx.x, g.applying_splits));
    } else if (PLANES || a.stage == 0) {
        leave_partial_sums(Block(a, g, blockIdx.x, g.summing_splits));
    } else {
        merge(Block(a, g, 0, 1));
    }
}
