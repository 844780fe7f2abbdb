// As much of CUDA as the kernels use, and the functions of ptx.cuh.
#include <math.h>

#define __device__
#define __global__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __powf powf

extern "C" {
extern struct Coordinates { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
extern char shared_bytes[];
void __syncthreads();
void wait_for_warp();
}
inline void __syncwarp(unsigned = ~0u) { wait_for_warp(); }
inline void __threadfence() {}
inline void __threadfence_system() {}
template <typename T> static T* dynamic_shared() { return reinterpret_cast<T*>(shared_bytes); }

template <typename T>
static T __shfl_sync(unsigned, T value, int lane) {
    static T values[1024];
    values[threadIdx.x] = value;
    wait_for_warp();
    value = values[threadIdx.x / 32 * 32 + lane % 32];
    wait_for_warp();
    return value;
}

template <typename T>
static T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <typename T, typename U> static T atomicAdd(T* place, U x) { return (*place += x) - x; }
template <typename T> static T rsqrt(T x) { return 1 / sqrt(x); }
static float rough_exp(float x) { return exp2f(x * 1.442695041f); }
static float rough_reciprocal(float x) { return 1 / x; }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

static unsigned short float_to_bfloat(float x) {
    const unsigned wide = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
}

static unsigned floats_to_halves(float low, float high) { return float_to_half(low) | unsigned(float_to_half(high)) << 16; }
static unsigned floats_to_bfloats(float low, float high) { return float_to_bfloat(low) | unsigned(float_to_bfloat(high)) << 16; }
template <typename T> static void start_copy(T* to, const T* from, bool is_real) { *to = is_real ? *from : T{}; }
inline void finish_copies() {}

// What each lane of the warp has offered. The lanes take turns with two buffers, so one wait is enough.
template <typename T>
static const T* offered(T value) {
    static T values[2][1024];
    static bool turns[1024];
    T* buffer = values[turns[threadIdx.x] ^= 1];
    buffer[threadIdx.x] = value;
    wait_for_warp();
    return buffer + threadIdx.x / 32 * 32;
}

template <bool BFLOAT>
__attribute__((noinline)) static void mma(float* sums, const unsigned* upper, const unsigned* lower, const unsigned* columns) {
    struct Octets { float upper[4], lower[4], columns[4]; } mine;
    for (int n = 0; n < 4; ++n) {
        const auto element = [n](const unsigned* words) {
            const unsigned short bits = words[n / 2] >> n % 2 * 16;
            return BFLOAT ? __uint_as_float(unsigned(bits) << 16) : half_to_float(bits);
        };
        mine.upper[n] = element(upper), mine.lower[n] = element(lower), mine.columns[n] = element(columns);
    }
    const Octets* lanes = offered(mine);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int sum = 0; sum < 4; ++sum)
        for (int holder = 0; holder < 4; ++holder) {
            const Octets &row = lanes[4 * g + holder], &column = lanes[4 * (2 * t + sum % 2) + holder];
            for (int n = 0; n < 4; ++n) sums[sum] += (sum < 2 ? row.upper : row.lower)[n] * column.columns[n];
        }
}

template <bool TRANSPOSED>
__attribute__((noinline)) static void load_matrices(const void* row, unsigned& first, unsigned& second, unsigned& third, unsigned& fourth) {
    struct alignas(16) Row { unsigned short of[8]; };
    const Row* rows = offered(*static_cast<const Row*>(row));
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    unsigned* words[] = {&first, &second, &third, &fourth};
    for (unsigned* word : words) {
        const auto element = [=](int n) -> unsigned { return TRANSPOSED ? rows[n].of[g] : rows[g].of[n]; };
        *word = element(2 * t) | element(2 * t + 1) << 16;
        rows += 8;
    }
}
