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
