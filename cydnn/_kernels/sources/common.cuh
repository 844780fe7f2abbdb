// What every kernel shares: its arguments, element types, vectors of elements, and division.
// The text before this defines Real, the type to compute in; Index and Offset; and V, a vector's length.

using Whole = long long;
constexpr int THREADS = 256;

// launcher.pyx fills this in.
struct Arguments {
    void* arrays[16];
    union { double real; Whole whole; } numbers[12];
    char* scratch;
    volatile Whole* faults;
    Whole reporter, stage;
};

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

template <typename T> INLINE T widen(T x) { return x; }
INLINE float widen(Half x) { return half_to_float(x.bits); }
INLINE float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <typename T, typename U> INLINE void narrow(T& to, U x) { to = T(x); }
template <typename U> INLINE void narrow(Half& to, U x) { to.bits = float_to_half(float(x)); }
template <typename U> INLINE void narrow(BFloat& to, U x) { to.bits = float_to_bfloat(float(x)); }

template <typename T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
INLINE Real infinity() { return __uint_as_float(0x7F800000); }

template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Words { unsigned of[BYTES / 4]; };
template <> struct Words<2> { unsigned short of[1]; };
template <> struct Words<1> { unsigned char of[1]; };

// N elements. They are kept as words, so that they move in one instruction and fill their registers.
template <typename T, int N = V>
union Pack {
    Words<sizeof(T) * N> words;
    T of[N];
    INLINE auto operator[](int v) const { return widen(of[v]); }
};

// How a vector's elements lie: side by side and aligned, all in one place, or `step` apart.
enum Spacing { DENSE, SAME, STRIDED };

template <typename T, Spacing SPACING, int N = V>
INLINE Pack<T, N> load(const void* array, Offset at, Offset step = 1) {
    const T* first = static_cast<const T*>(array) + at;
    Pack<T, N> pack;
    if (SPACING == DENSE) {
        pack.words = reinterpret_cast<const Pack<T, N>*>(first)->words;
    } else {
        UNROLLED for (int v = 0; v < N; ++v) pack.of[v] = first[SPACING == SAME ? 0 : v * step];
    }
    return pack;
}

template <Spacing SPACING, typename T, int N>
INLINE void store(void* array, Offset at, Offset step, const Pack<T, N>& pack) {
    T* first = static_cast<T*>(array) + at;
    if (SPACING == DENSE) {
        reinterpret_cast<Pack<T, N>*>(first)->words = pack.words;
    } else {
        UNROLLED for (int v = 0; v < N; ++v) first[v * step] = pack.of[v];
    }
}

// A size that positions are divided by. Below 2^31, that is a multiplication and a shift.
struct Divider {
    Whole size, magic, shift;

    // Returns position % size, and leaves the quotient in `position`.
    INLINE Index take(Index& position) const {
        const Index before = position;
        if (sizeof(Index) == 4) position = (__umulhi(before, unsigned(magic)) + before) >> shift;
        else position = before / Index(size);
        return before - position * Index(size);
    }
};

// Some axes, the innermost first, and each array's strides along them.
template <int RANK, int ARRAYS>
struct Axes {
    Divider sizes[RANK];
    Whole strides[RANK][ARRAYS];

    INLINE void add_offsets(Index position, Offset (&offsets)[ARRAYS]) const {
        UNROLLED for (int axis = 0; axis < RANK; ++axis) {
            const Offset along = axis == RANK - 1 ? position : sizes[axis].take(position);
            UNROLLED for (int n = 0; n < ARRAYS; ++n) offsets[n] += along * Offset(strides[axis][n]);
        }
    }
};

INLINE Index thread_number() { return Index(blockIdx.x) * THREADS + threadIdx.x; }
