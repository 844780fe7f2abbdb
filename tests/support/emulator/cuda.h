// As much of CUDA as the kernels use, and the functions of ptx.cuh.
#include <math.h>

#define __device__
#define __global__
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
