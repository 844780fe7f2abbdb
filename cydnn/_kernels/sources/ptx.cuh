// All that needs PTX. NVIDIA's half-precision headers would triple the time to compile a kernel.

// The block's share of memory, of the size that its `Program` names.
template <typename T>
INLINE T* dynamic_shared() {
    extern __shared__ __align__(128) char shared_bytes[];
    return reinterpret_cast<T*>(shared_bytes);
}

INLINE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE unsigned short float_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const unsigned wide = __float_as_uint(value);
    return value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
}

// The hardware's approximations. They flush subnormal numbers, which saves three instructions each.
INLINE float rough_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
}

INLINE float rough_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Two numbers in one word, the first in its low half.
INLINE unsigned floats_to_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return float_to_half(low) | unsigned(float_to_half(high)) << 16;
#endif
}

INLINE unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return float_to_bfloat(low) | unsigned(float_to_bfloat(high)) << 16;
#endif
}

// Starts to copy a T from global to shared memory. Unless `is_real`, it writes zeros and reads nothing.
template <typename T>
INLINE void start_copy(T* to, const T* from, bool is_real) {
#if __CUDA_ARCH__ >= 800
    const unsigned place = __cvta_generic_to_shared(to);
    if constexpr (sizeof(T) == 16)
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                     :: "r"(place), "l"(from), "r"(unsigned(is_real)) : "memory");
    else if constexpr (sizeof(T) >= 4)
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; }"
                     :: "r"(place), "l"(from), "r"(unsigned(is_real)), "n"(sizeof(T)) : "memory");
    else
#endif
        *to = is_real ? *from : T{};
}

// Waits for the copies that this thread has started.
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
// A warp adds the product of a 16x16 and a 16x8 matrix to `sums`. Each operand is an octet: 8 lines that
// are 16 deep, of which lane 4g + t has line g at the depths (2t, 2t + 1) and (2t + 8, 2t + 9). It has
// the sums of rows g and g + 8, in columns 2t and 2t + 1.
#define MMA(TYPE)                                                                                        \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                                    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(columns[0]), "r"(columns[1]))

template <bool BFLOAT>
INLINE void mma(float* sums, const unsigned* upper, const unsigned* lower, const unsigned* columns) {
    if constexpr (BFLOAT) MMA("bf16");
    else MMA("f16");
}

// A warp reads four 8x8 matrices of 16-bit elements from shared memory. Lane 8m + r names row r of
// matrix m. Lane 4g + t gets elements 2t and 2t + 1 of each one's row g, or if TRANSPOSED its column g.
#define LDMATRIX(HOW)                                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];"               \
                 : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)                                  \
                 : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory")

template <bool TRANSPOSED>
INLINE void load_matrices(const void* row, unsigned& first, unsigned& second, unsigned& third, unsigned& fourth) {
    if constexpr (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
}
#endif
