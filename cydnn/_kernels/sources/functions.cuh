// The functions of formulas that CUDA lacks.

template <typename T> INLINE T sign_of(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
INLINE Whole absolute(Whole x) { return x < 0 ? -x : x; }
INLINE Real absolute(Real x) { return fabs(x); }

// Division rounds down and a remainder has the divisor's sign, as in Python. Ints give 0 for 0.
INLINE Whole truncated_rest(Whole a, Whole b) { return b == 0 || b == -1 ? 0 : a % b; }
INLINE Real truncated_rest(Real a, Real b) { return fmod(a, b); }

template <typename T>
INLINE T floored_rest(T a, T b) {
    const T rest = truncated_rest(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE Whole floored_quotient(Whole a, Whole b) {
    if (b == 0 || b == -1) return a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE Real floored_quotient(Real a, Real b) {
    const Real rest = fmod(a, b);
    return b == 0 ? a / b : rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

// ROUGH means that all results have 16 bits, and the hardware's approximations have more.
INLINE Real exponential(Real x) { return ROUGH ? rough_exp(x) : exp(x); }
// For x less a row's maximum. The rounding of that difference costs as much as the approximation.
INLINE Real exp_of_gap(Real x) { return sizeof(Real) == 4 ? rough_exp(x) : exp(x); }

INLINE Real normal_cdf(Real x) {
    if (!ROUGH) return Real(0.5) * (1 + erf(x * Real(0.7071067811865476)));
    // Abramowitz and Stegun, 26.2.17. It is within 1e-7.
    const float t = rough_reciprocal(1 + 0.2316419f * fabsf(x));
    const float series = (((0.5307027f * t - 0.7265760f) * t + 0.7107069f) * t - 0.1422484f) * t + 0.1274148f;
    const float tail = series * t * rough_exp(-0.5f * float(x) * float(x));
    return x > 0 ? 1 - tail : tail;
}

INLINE bool within(const Arguments& a, Whole index, Whole low, Whole high, bool counts) {
    const bool inside = low <= index && index < high;
    if (counts && !inside) {
        a.faults[1] = index;
        a.faults[2] = high;
        __threadfence_system();
        a.faults[0] = a.reporter;
    }
    return counts && inside;
}

template <typename T, typename U>
INLINE U converted(U x) {
    T held;
    narrow(held, x);
    return U(widen(held));
}

template <typename T>
INLINE auto shifted(const void* array, Offset at, Whole by, bool valid) {
    return valid ? widen(static_cast<const T*>(array)[at + by]) : 0;
}

template <typename T> INLINE void add_to(T* place, T x) { atomicAdd(place, x); }
INLINE void add_to(Whole* place, Whole x) { atomicAdd(reinterpret_cast<unsigned long long*>(place), x); }

// Half of the block of Philox4x32-10 (Salmon et al., 2011) for a key and a 128-bit counter.
INLINE Whole philox(Whole key, Whole low, Whole high, bool second) {
    unsigned k0 = key, k1 = key >> 32, c0 = low, c1 = low >> 32, c2 = high, c3 = high >> 32;
    UNROLLED for (int turn = 0; turn < 10; ++turn) {
        const unsigned n0 = __umulhi(0xCD9E8D57, c2) ^ c1 ^ k0, n2 = __umulhi(0xD2511F53, c0) ^ c3 ^ k1;
        c1 = 0xCD9E8D57 * c2, c3 = 0xD2511F53 * c0, c0 = n0, c2 = n2;
        k0 += 0x9E3779B9, k1 += 0xBB67AE85;
    }
    return (unsigned long long)(second ? c3 : c1) << 32 | (second ? c2 : c0);
}

// From 0 up to 1, in the steps that Real can hold.
INLINE Real fraction_of(Whole bits) {
    constexpr int DIGITS = sizeof(Real) == 4 ? 24 : 53;
    return Real((unsigned long long)bits >> (64 - DIGITS)) / Real(1LL << DIGITS);
}
