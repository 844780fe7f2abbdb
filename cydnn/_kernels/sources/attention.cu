// Attention by its definition, with a warp for each row and no matrix of scores. See plain.py.
// Forward has one stage. Backward has one for dq, one for dk and dv, and one for the bias's gradient.
// With MENDS it follows cuDNN, and computes only the rows that cuDNN may have left wrong.

// An array's number among the arguments, or -1, and its strides for the batch, head, row and channel.
struct Array { Whole slot, strides[4]; };

struct Side {
    Whole longest, tokens;
    Array lengths, offsets;
};

struct Geometry {
    Whole batch, heads, key_heads, size, value_size;
    Whole causal, from_bottom, window, pages, page_size;
    Whole bias_shape[4];
    Side queries, keys;
    Array q, k, v, o, statistics, bias, page_table, seed, d_o, dq, dk, dv, dbias;
};

constexpr Real LEAST_STATISTIC = -1e30;

template <typename T>
INLINE T* place(const Arguments& a, const Array& x, Whole batch, Whole head = 0, Whole row = 0) {
    return static_cast<T*>(a.arrays[x.slot]) + batch * x.strides[0] + head * x.strides[1] + row * x.strides[2];
}

INLINE Whole clamp(Whole x, Whole most) { return x < 0 ? 0 : x > most ? most : x; }

INLINE Real warp_sum(Real x) {
    UNROLLED for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

// A row's channels, spread over the warp.
struct Row {
    Real of[SHARE] = {};

    INLINE Row() {}
    INLINE Row(const Element* first, const Array& x, Whole size) {
        UNROLLED for (int n = 0; n < SHARE; ++n)
            if (channel(n) < size) of[n] = widen(first[channel(n) * x.strides[3]]);
    }
    INLINE void write(Element* first, const Array& x, Whole size, Real factor) const {
        UNROLLED for (int n = 0; n < SHARE; ++n)
            if (channel(n) < size) narrow(first[channel(n) * x.strides[3]], factor * of[n]);
    }
    INLINE Real dot(const Row& other) const {
        Real sum = 0;
        UNROLLED for (int n = 0; n < SHARE; ++n) sum += of[n] * other.of[n];
        return warp_sum(sum);
    }
    INLINE void add(Real factor, const Row& other, Real own_factor = 1) {
        UNROLLED for (int n = 0; n < SHARE; ++n) of[n] = own_factor * of[n] + factor * other.of[n];
    }
    static INLINE int channel(int n) { return 32 * n + threadIdx.x % 32; }
};

// Where one sequence's queries or keys are. Of its `room` rows, the first `length` count.
struct Span {
    Whole start = 0, length, room;

    INLINE Span(const Arguments& a, const Side& side, Whole batch) : length(side.longest), room(length) {
        if (side.lengths.slot >= 0) length = clamp(*place<int>(a, side.lengths, batch), room);
        if (side.offsets.slot >= 0) {
            start = clamp(*place<int>(a, side.offsets, batch), side.tokens);
            const Whole end = clamp(*place<int>(a, side.offsets, batch + 1), side.tokens);
            length = room = clamp(end - start, room);
        }
    }
};

struct Range { Whole first, end; };

INLINE Real as_bias(bool visible) { return visible ? 0 : -infinity(); }
template <typename T> INLINE Real as_bias(T x) { return widen(x); }

struct Sequence {
    const Arguments& a;
    const Geometry& g;
    const Whole batch;
    const Span queries, keys;

    INLINE Sequence(const Arguments& a, const Geometry& g, Whole batch)
        : a(a), g(g), batch(batch), queries(a, g.queries, batch), keys(a, g.keys, batch) {}

    INLINE Real scale() const { return a.numbers[0].real; }
    INLINE Whole diagonal() const { return g.from_bottom ? keys.length - queries.length : 0; }

    INLINE Range keys_of(Whole i) const {
        if (i >= queries.length) return {0, 0};
        if (!g.causal) return {0, keys.length};
        const Whole end = i + diagonal() + 1;
        return {g.window ? clamp(end - g.window, keys.length) : 0, clamp(end, keys.length)};
    }

    INLINE Range queries_of(Whole j) const {
        if (j >= keys.length) return {0, 0};
        if (!g.causal) return {0, queries.length};
        const Whole first = j - diagonal();
        return {clamp(first, queries.length), g.window ? clamp(first + g.window, queries.length) : queries.length};
    }

    INLINE Element* at_query(const Array& x, Whole head, Whole i) const {
        return place<Element>(a, x, batch, head, queries.start + i);
    }

    INLINE Element* at_key(const Array& x, Whole group, Whole j) const {
        if (!g.pages) return place<Element>(a, x, batch, group, keys.start + j);
        const Whole page = clamp(*place<int>(a, g.page_table, batch, j / g.page_size), g.pages - 1);
        return place<Element>(a, x, page, group, j % g.page_size);
    }

    INLINE Row query(const Array& x, Whole head, Whole i, Whole size) const { return Row(at_query(x, head, i), x, size); }
    INLINE Row key(const Array& x, Whole group, Whole j, Whole size) const { return Row(at_key(x, group, j), x, size); }
    INLINE Real& statistic(Whole head, Whole i) const { return *place<Real>(a, g.statistics, batch, head, i); }

    INLINE Real score(const Row& q, const Row& k, Whole head, Whole i, Whole j) const {
        const Real product = scale() * q.dot(k);
        if (g.bias.slot < 0) return product;
        return product + as_bias(place<Bias>(a, g.bias, batch, head, i)[j * g.bias.strides[3]]);
    }

    // What dropout multiplies a probability by.
    INLINE Real kept(Whole head, Whole i, Whole j) const {
        if (g.seed.slot < 0) return 1;
        const Whole bits = philox(*place<Whole>(a, g.seed, 0), i * g.keys.longest + j, batch * g.heads + head, false);
        return ((unsigned long long)bits >> 40) < a.numbers[1].real * (1 << 24) ? 0 : 1 / (1 - a.numbers[1].real);
    }
};

// A masked row comes from cuDNN as NaN or as zeros. Dropout gives zeros too, and those must stay.
INLINE bool is_sound(const Sequence& s, Whole head, Whole i) {
    const Geometry& g = s.g;
    if (g.statistics.slot >= 0 && !(s.statistic(head, i) >= LEAST_STATISTIC)) return false;
    const Row o = s.query(g.o, head, i, g.value_size);
    const Real squares = o.dot(o);
    return squares > 0 || (squares == 0 && g.seed.slot >= 0);
}

INLINE void forward(const Sequence& s, Whole head, Whole i) {
    const Geometry& g = s.g;
    const Range seen = s.keys_of(i);
    if (MENDS && seen.first < seen.end && is_sound(s, head, i)) return;
    const Whole group = head / (g.heads / g.key_heads);
    const Row q = i < s.queries.length ? s.query(g.q, head, i, g.size) : Row();
    Row o;
    Real largest = -infinity(), total = 0;
    for (Whole j = seen.first; j < seen.end; ++j) {
        const Real score = s.score(q, s.key(g.k, group, j, g.size), head, i, j);
        if (score == -infinity()) continue;
        const Real next = maximum(largest, score), fading = exp(largest - next), power = exp(score - next);
        o.add(power * s.kept(head, i, j), s.key(g.v, group, j, g.value_size), fading);
        total = total * fading + power, largest = next;
    }
    if (i < s.queries.room) o.write(s.at_query(g.o, head, i), g.o, g.value_size, total == 0 ? 0 : 1 / total);
    if (g.statistics.slot >= 0 && threadIdx.x % 32 == 0) s.statistic(head, i) = largest + log(total);
}

// A query, with what the gradients need of it.
struct Query {
    const Sequence& s;
    const Whole head, i;
    const Row q, d_o;
    const Real statistic, delta;

    INLINE Query(const Sequence& s, Whole head, Whole i)
        : s(s), head(head), i(i), q(s.query(s.g.q, head, i, s.g.size)), d_o(s.query(s.g.d_o, head, i, s.g.value_size)),
          statistic(s.statistic(head, i)), delta(d_o.dot(s.query(s.g.o, head, i, s.g.value_size))) {}

    // The gradient of its score for key j. `weight` becomes that key's share in the output.
    INLINE Real gradient(const Row& k, const Row& v, Whole j, Real& weight) const {
        const Real score = s.score(q, k, head, i, j), kept = s.kept(head, i, j);
        const Real p = statistic < LEAST_STATISTIC ? 0 : exp(score - statistic);
        weight = p * kept;
        return p * (d_o.dot(v) * kept - delta);
    }
};

INLINE void query_gradient(const Sequence& s, Whole head, Whole i) {
    const Geometry& g = s.g;
    const Range seen = s.keys_of(i);
    if (i >= s.queries.room || (MENDS && seen.first < seen.end)) return;
    Row dq;
    if (seen.first < seen.end) {
        const Whole group = head / (g.heads / g.key_heads);
        const Query query(s, head, i);
        Real weight;
        for (Whole j = seen.first; j < seen.end; ++j) {
            const Row k = s.key(g.k, group, j, g.size);
            dq.add(query.gradient(k, s.key(g.v, group, j, g.value_size), j, weight), k);
        }
    }
    dq.write(s.at_query(g.dq, head, i), g.dq, g.size, s.scale());
}

INLINE void key_gradients(const Sequence& s, Whole group, Whole j) {
    const Geometry& g = s.g;
    const Range seers = s.queries_of(j);
    if (j >= s.keys.room || (MENDS && seers.first < seers.end)) return;
    const Whole members = g.heads / g.key_heads;
    const Row k = s.key(g.k, group, j, g.size), v = s.key(g.v, group, j, g.value_size);
    Row dk, dv;
    Real weight;
    for (Whole head = group * members; head < (group + 1) * members; ++head)
        for (Whole i = seers.first; i < seers.end; ++i) {
            const Query query(s, head, i);
            dk.add(query.gradient(k, v, j, weight), query.q);
            dv.add(weight, query.d_o);
        }
    dk.write(s.at_key(g.dk, group, j), g.dk, g.size, s.scale());
    dv.write(s.at_key(g.dv, group, j), g.dv, g.value_size, 1);
}

// One element, summed over the axes along which the bias is broadcast.
INLINE void bias_gradient(const Arguments& a, const Geometry& g, Whole rest) {
    const Whole sizes[4] = {g.batch, g.heads, g.queries.longest, g.keys.longest};
    Range axes[4];
    UNROLLED for (int axis = 3; axis >= 0; --axis) {
        const Whole index = rest % g.bias_shape[axis];
        axes[axis] = {index, g.bias_shape[axis] == 1 ? sizes[axis] : index + 1};
        rest /= g.bias_shape[axis];
    }
    if (rest) return;
    Real sum = 0, weight;
    for (Whole batch = axes[0].first; batch < axes[0].end; ++batch) {
        const Sequence s(a, g, batch);
        for (Whole head = axes[1].first; head < axes[1].end; ++head)
            for (Whole i = axes[2].first; i < minimum(axes[2].end, s.queries.length); ++i) {
                const Whole group = head / (g.heads / g.key_heads);
                const Range seen = s.keys_of(i);
                const Query query(s, head, i);
                for (Whole j = maximum(seen.first, axes[3].first); j < minimum(seen.end, axes[3].end); ++j)
                    sum += query.gradient(s.key(g.k, group, j, g.size), s.key(g.v, group, j, g.value_size), j, weight);
            }
    }
    Bias* row = place<Bias>(a, g.dbias, axes[0].first, axes[1].first, axes[2].first);
    if (threadIdx.x % 32 == 0) narrow(row[axes[3].first * g.dbias.strides[3]], sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    const Whole warp = Whole(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    if (BACKWARD && !MENDS && a.stage == 2) return bias_gradient(a, g, warp);
    const bool by_key = BACKWARD && a.stage == 1;
    const Whole rows = by_key ? g.keys.longest : g.queries.longest, heads = by_key ? g.key_heads : g.heads;
    const Whole row = warp % rows, head = warp / rows % heads, batch = warp / rows / heads;
    if (batch >= g.batch) return;
    const Sequence s(a, g, batch);
    if (!BACKWARD) forward(s, head, row);
    else if (by_key) key_gradients(s, head, row);
    else query_gradient(s, head, row);
}
