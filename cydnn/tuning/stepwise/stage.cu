// One stage of a graph: for each element, at most one fold, and then a short list of steps.
// It interprets them in double precision, so that one compilation serves every graph.
// The text before this defines RANK, WINDOWS, MAX_STEPS and the enums. stages.py fills the structs.

// `strides` weigh an element's coordinates, the innermost first.
struct Access { char* data; Whole type, strides[RANK]; };

// Its result is rounded to the type of `access`, and later steps name it by its position.
struct Step { Whole op, operands[3]; double settings[3]; Access access; };

// Along one spatial axis, a term reads at (coordinates . strides + tap * step + shift) / divisor.
struct Window { Whole strides[RANK], step, shift, divisor, size, stride; };

struct Factor { Access access; Whole run_stride, tap_strides[RANK], group_stride; };

// The terms are `taps` runs of `run` elements. The first axes of the taps move the windows of `a`.
struct Fold {
    Whole op, run, taps, run_lanes, lanes, tap_sizes[RANK], group_size, group_strides[RANK];
    Factor a, b;
    Window windows[WINDOWS];
};

struct Tally { double squares, measured, wrong, example; };

struct Geometry {
    Whole action, count, skip, blocks, step_count, sizes[RANK];
    double tolerance, least_error;
    Tally* tally;
    Access target;
    Fold fold;
    Step steps[MAX_STEPS];
};

// Element types

struct Minifloat { int digits, bias, largest; };
INLINE Minifloat minifloat(Whole type) {
    return type == FLOAT8_E4M3FN ? Minifloat{3, 7, 0x7E} : Minifloat{2, 15, 0x7B};
}

INLINE double not_a_number() { return __uint_as_float(0x7FC00000); }

__device__ __noinline__ double from_minifloat(int bits, Minifloat form) {
    const int code = bits & 0x7F, exponent = code >> form.digits, unit = 1 << form.digits;
    if (code > form.largest) return not_a_number();
    const int significand = exponent ? unit + code % unit : code;
    return ldexp(bits & 0x80 ? -1.0 : 1.0, maximum(exponent, 1) - form.bias - form.digits) * significand;
}

// It saturates, as cuDNN does.
__device__ __noinline__ int to_minifloat(double x, Minifloat form) {
    if (x != x) return 0x7F;
    const double size = minimum(fabs(x), from_minifloat(form.largest, form));
    const int exponent = maximum(size ? ilogb(size) : -form.bias, 1 - form.bias);
    const int significand = rint(ldexp(size, form.digits - exponent));
    return (x < 0 ? 0x80 : 0) + ((exponent + form.bias - 1) << form.digits) + significand;
}

INLINE double saturated(double x, double least, double most) {
    return x != x ? 0 : minimum(maximum(rint(x), least), most);
}

__device__ __noinline__ double rounded(double x, Whole type) {
    switch (type) {
        case FLOAT32: return float(x);
        case FLOAT16: return half_to_float(float_to_half(x));
        case BFLOAT16: return widen(BFloat{float_to_bfloat(x)});
        case FLOAT8_E4M3FN:
        case FLOAT8_E5M2: return from_minifloat(to_minifloat(x, minifloat(type)), minifloat(type));
        case BOOL: return x != 0;
        case INT8: return saturated(x, -128, 127);
        case UINT8: return saturated(x, 0, 255);
        case INT32: return saturated(x, -2147483648.0, 2147483647.0);
        case INT64: return saturated(x, -9223372036854775808.0, 9223372036854774784.0);
    }
    return x;
}

template <typename T> INLINE T& element(char* data, Whole at) { return reinterpret_cast<T*>(data)[at]; }

// An absent array is all ones.
__device__ __noinline__ double read(char* data, Whole type, Whole at) {
    switch (type) {
        case FLOAT64: return element<double>(data, at);
        case FLOAT32: return element<float>(data, at);
        case FLOAT16: return widen(element<Half>(data, at));
        case BFLOAT16: return widen(element<BFloat>(data, at));
        case FLOAT8_E4M3FN:
        case FLOAT8_E5M2: return from_minifloat(element<unsigned char>(data, at), minifloat(type));
        case BOOL:
        case UINT8: return element<unsigned char>(data, at);
        case INT8: return element<signed char>(data, at);
        case INT32: return element<int>(data, at);
        case INT64: return element<Whole>(data, at);
    }
    return 1;
}

// x is already rounded to the type.
INLINE void write(char* data, Whole type, Whole at, double x) {
    switch (type) {
        case FLOAT64: return narrow(element<double>(data, at), x);
        case FLOAT32: return narrow(element<float>(data, at), x);
        case FLOAT16: return narrow(element<Half>(data, at), x);
        case BFLOAT16: return narrow(element<BFloat>(data, at), x);
        case FLOAT8_E4M3FN:
        case FLOAT8_E5M2: return narrow(element<unsigned char>(data, at), to_minifloat(x, minifloat(type)));
        case BOOL:
        case UINT8: return narrow(element<unsigned char>(data, at), x);
        case INT8: return narrow(element<signed char>(data, at), x);
        case INT32: return narrow(element<int>(data, at), x);
        case INT64: return narrow(element<Whole>(data, at), x);
    }
}

// Positions

struct Position {
    Whole along[RANK];

    INLINE Position(Whole number, const Whole (&sizes)[RANK]) {
        UNROLLED for (int axis = 0; axis < RANK; ++axis) {
            const Whole size = sizes[axis], before = number;
            if (size > 1) number = (number | size) >> 32 ? number / size : unsigned(number) / unsigned(size);
            along[axis] = size > 1 ? before - number * size : 0;
        }
    }

    INLINE Whole offset(const Whole (&strides)[RANK]) const {
        Whole sum = 0;
        UNROLLED for (int axis = 0; axis < RANK; ++axis) sum += along[axis] * strides[axis];
        return sum;
    }
};

// Folds

INLINE double identity(Whole op) {
    if (op == FOLD_MIN || op == FOLD_MAX) return op == FOLD_MIN ? infinity() : -infinity();
    return op == FOLD_MUL || op == FOLD_MUL_NO_ZEROS;
}

INLINE double term(Whole op, double x) {
    return op == FOLD_AMAX || op == FOLD_NORM1 ? fabs(x) : op == FOLD_MUL_NO_ZEROS && x == 0 ? 1 : x;
}

INLINE double joined(Whole op, double a, double b) {
    if (op == FOLD_ADD || op == FOLD_NORM1) return a + b;
    if (op == FOLD_MUL || op == FOLD_MUL_NO_ZEROS) return a * b;
    return op == FOLD_MIN ? minimum(a, b) : maximum(a, b);
}

// Nearly all the time of a convolution or a product goes here.
template <typename T>
INLINE float dot(const Fold& f, Whole a_at, Whole b_at, int lane) {
    const T* a = &element<T>(f.a.access.data, a_at + lane * f.a.run_stride);
    const T* b = &element<T>(f.b.access.data, b_at + lane * f.b.run_stride);
    const Whole a_step = f.run_lanes * f.a.run_stride, b_step = f.run_lanes * f.b.run_stride;
    float sum = 0;
    for (Whole at = lane; at < f.run; at += f.run_lanes, a += a_step, b += b_step)
        sum += widen(*a) * widen(*b);
    return sum;
}

INLINE double fold_run(const Fold& f, Whole a_at, Whole b_at, int lane) {
    if (f.op == FOLD_DOT) {
        if (f.a.access.type == FLOAT16) return dot<Half>(f, a_at, b_at, lane);
        if (f.a.access.type == BFLOAT16) return dot<BFloat>(f, a_at, b_at, lane);
        return dot<float>(f, a_at, b_at, lane);
    }
    double total = identity(f.op);
    for (Whole at = lane; at < f.run; at += f.run_lanes) {
        const double a = read(f.a.access.data, f.a.access.type, a_at + at * f.a.run_stride);
        const double b = read(f.b.access.data, f.b.access.type, b_at + at * f.b.run_stride);
        total = joined(f.op, total, term(f.op, a * b));
    }
    return total;
}

// One lane's share of an element's terms.
INLINE double fold_share(const Fold& f, Whole op, const Position& position, int lane) {
    const Whole group = position.offset(f.group_strides) / f.group_size;
    const Whole a_start = position.offset(f.a.access.strides) + group * f.a.group_stride;
    const Whole b_start = position.offset(f.b.access.strides) + group * f.b.group_stride;
    const int run_lanes = f.run_lanes, tap_lanes = int(f.lanes) / run_lanes;
    Whole corners[WINDOWS];
    UNROLLED for (int n = 0; n < WINDOWS; ++n)
        corners[n] = position.offset(f.windows[n].strides) + f.windows[n].shift;
    double total = identity(op);
    for (Whole number = lane / run_lanes; number < f.taps; number += tap_lanes) {
        const Position tap(number, f.tap_sizes);
        Whole a_at = a_start + tap.offset(f.a.tap_strides);
        bool inside = true;
        UNROLLED for (int n = 0; n < WINDOWS; ++n) {
            const Window& window = f.windows[n];
            const Whole scaled = corners[n] + tap.along[n] * window.step;
            const Whole index = window.divisor == 1 ? scaled : scaled / window.divisor;
            inside = inside && scaled >= 0 && index < window.size && index * window.divisor == scaled;
            a_at += index * window.stride;
        }
        const Whole b_at = b_start + tap.offset(f.b.tap_strides);
        if (inside) total = joined(op, total, fold_run(f, a_at, b_at, lane % run_lanes));
    }
    return total;
}

// Every thread of the block must call it. An element's first lane gets the result.
INLINE double fold(const Fold& f, const Position& position, int lane) {
    __shared__ double shares[THREADS];
    const Whole op = f.op == FOLD_DOT ? FOLD_ADD : f.op;
    double total = fold_share(f, op, position, lane);
    for (int distance = f.lanes / 2; distance; distance /= 2) {
        shares[threadIdx.x] = total;
        __syncthreads();
        if (lane < distance) total = joined(op, total, shares[threadIdx.x + distance]);
        __syncthreads();
    }
    return total;
}

// Steps. They follow cydnn/reference/pointwise.py, and a gradient takes dy and then x.

__device__ __noinline__ double exponential(double x) { return exp(x); }
__device__ __noinline__ double bend(double x) { return tanh(x); }
__device__ __noinline__ double error_function(double x) { return erf(x); }
INLINE double sigmoid(double x) { return 1 / (1 + exponential(-x)); }
INLINE double normal_cdf(double x) { return (1 + error_function(x * 0.7071067811865476)) / 2; }

constexpr double ROOT = 0.7978845608028654, CUBIC = 0.044715;  // of 2 / pi; and GELU's
INLINE double gelu_bend(double x) { return bend(ROOT * (x + CUBIC * x * x * x)); }

// A multiple of 1/128, not 0 and at most 1, so that products and their sums are exact in float32.
INLINE double noise(Whole number, Whole seed, bool is_signed) {
    unsigned long long bits = (number + 1) * 0x9E3779B97F4A7C15ull + seed * 0xD1B54A32D192ED03ull;
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ull;
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ull;
    return double((bits >> 57) + 1) / (is_signed && bits >> 56 & 1 ? -128 : 128);
}

// p, q and r are the settings.
__device__ __noinline__ double pointwise(
        Whole op, double a, double b, double c, double p, double q, double r) {
    switch (op) {
        case OP_ABS: return fabs(a);
        case OP_NEG: return -a;
        case OP_CEIL: return ceil(a);
        case OP_FLOOR: return floor(a);
        case OP_EXP: return exponential(a);
        case OP_LOG: return log(a);
        case OP_SQRT: return sqrt(a);
        case OP_RSQRT: return 1 / sqrt(a);
        case OP_RECIPROCAL: return 1 / a;
        case OP_SIN: return sin(a);
        case OP_COS: return cos(a);
        case OP_TAN: return tan(a);
        case OP_ERF: return error_function(a);
        case OP_ADD: return a + p * b;
        case OP_SUB: return a - b;
        case OP_MUL: return a * b;
        case OP_DIV: return a / b;
        case OP_MOD: return fmod(a, b);
        case OP_POW: return pow(a, b);
        case OP_MIN: return minimum(a, b);
        case OP_MAX: return maximum(a, b);
        case OP_ADD_SQUARE: return a + b * b;
        case OP_RELU: return a < p ? p + r * (a - p) : minimum(a, q);
        case OP_TANH: return bend(a);
        case OP_SIGMOID: return sigmoid(a);
        case OP_ELU: return a > 0 ? a : p * expm1(a);
        case OP_GELU: return a * normal_cdf(a);
        case OP_GELU_APPROX_TANH: return a * (1 + gelu_bend(a)) / 2;
        case OP_SOFTPLUS: return (maximum(p * a, 0.0) + log1p(exponential(-fabs(p * a)))) / p;
        case OP_SWISH: return a * sigmoid(p * a);
        case OP_RELU_BACKWARD: return a * (b <= p ? r : b < q);
        case OP_TANH_BACKWARD: return a * (1 - bend(b) * bend(b));
        case OP_SIGMOID_BACKWARD: return a * sigmoid(b) * sigmoid(-b);
        case OP_ELU_BACKWARD: return a * (b > 0 ? 1 : p * exponential(b));
        case OP_GELU_BACKWARD: return a * (normal_cdf(b) + ROOT / 2 * b * exponential(-b * b / 2));
        case OP_GELU_APPROX_TANH_BACKWARD: {
            const double bent = gelu_bend(b);
            return a * (1 + bent + b * (1 - bent * bent) * ROOT * (1 + 3 * CUBIC * b * b)) / 2;
        }
        case OP_SOFTPLUS_BACKWARD: return a * sigmoid(p * b);
        case OP_SWISH_BACKWARD: return a * sigmoid(p * b) * (1 + p * b * sigmoid(-p * b));
        case OP_CMP_EQ: return a == b;
        case OP_CMP_NEQ: return a != b;
        case OP_CMP_GT: return a > b;
        case OP_CMP_GE: return a >= b;
        case OP_CMP_LT: return a < b;
        case OP_CMP_LE: return a <= b;
        case OP_LOGICAL_AND: return a != 0 && b != 0;
        case OP_LOGICAL_OR: return a != 0 || b != 0;
        case OP_LOGICAL_NOT: return a == 0;
        case OP_BINARY_SELECT: return c != 0 ? a : b;
        case OP_CONSTANT: return p;
    }
    return a;
}

INLINE double evaluate(const Geometry& g, const Position& position, double folded) {
    double results[MAX_STEPS], x = results[0] = 0;
    for (int n = 0; n < g.step_count; ++n) {
        const Step& step = g.steps[n];
        const double p = step.settings[0], q = step.settings[1], r = step.settings[2];
        if (step.op == OP_LOAD) {
            x = read(step.access.data, step.access.type, position.offset(step.access.strides));
        } else {
            if (step.op == OP_FOLD) x = p * folded;
            else if (step.op == OP_INDEX) x = position.offset(step.access.strides);
            else if (step.op == OP_NOISE) x = p * noise(position.offset(step.access.strides), q, r != 0);
            else x = pointwise(step.op, results[step.operands[0]], results[step.operands[1]],
                               results[step.operands[2]], p, q, r);
            x = rounded(x, step.access.type);
        }
        results[n] = x;
    }
    return rounded(x, g.target.type);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments, const Geometry g) {
    const int lanes = g.fold.lanes, lane = threadIdx.x % lanes, per_block = THREADS / lanes;
    // An error counts against the element's size and that of a typical one, which MEASURE has found.
    double allowed = g.least_error, wrong = 0, example = 0;
    if (g.action == COMPARE && g.tally->measured)
        allowed += g.tolerance * sqrt(g.tally->squares / g.tally->measured);
    for (Whole first = Whole(blockIdx.x) * per_block; first < g.count; first += g.blocks * per_block) {
        const Whole turn = first + threadIdx.x / lanes, number = minimum(turn, g.count - 1) * g.skip;
        const Position position(number, g.sizes);
        const double folded = g.fold.taps ? fold(g.fold, position, lane) : 0;
        if (lane || turn >= g.count) continue;
        const double x = evaluate(g, position, folded);
        const Whole at = position.offset(g.target.strides);
        if (g.action == STORE) {
            write(g.target.data, g.target.type, at, x);
        } else if (!(fabs(x) < infinity())) {
            continue;  // a graph may take the logarithm of random numbers
        } else if (g.action == MEASURE) {
            atomicAdd(&g.tally->squares, x * x);
            atomicAdd(&g.tally->measured, 1.0);
        } else if (!(fabs(read(g.target.data, g.target.type, at) - x) <= allowed + g.tolerance * fabs(x))) {
            wrong += 1, example = number;
        }
    }
    if (wrong) {
        atomicAdd(&g.tally->wrong, wrong);
        g.tally->example = example;
    }
}
