// The activation that may follow a convolution. tuning/epilogue.py gives ACTIVATION and KEEPS_NAN.
// It needs functions.cuh.

enum Activation { IDENTITY, SIGMOID, RELU, TANH, CLIPPED_RELU, ELU, SWISH };

INLINE Real logistic(Real x) { return ROUGH ? rough_reciprocal(1 + rough_exp(-x)) : 1 / (1 + exp(-x)); }
INLINE Real rectified(Real x) { return KEEPS_NAN ? maximum(x, Real(0)) : fmax(x, Real(0)); }

// `coefficient` is the clipped ReLU's ceiling, ELU's scale, or the factor inside swish.
INLINE Real activated(Real x, Real coefficient) {
    switch (ACTIVATION) {
        case SIGMOID: return logistic(x);
        case RELU: return rectified(x);
        case TANH: return tanh(x);
        case CLIPPED_RELU: return minimum(rectified(x), coefficient);
        case ELU: return x > 0 ? x : coefficient * expm1(x);
        case SWISH: return x * logistic(coefficient * x);
        default: return x;
    }
}
