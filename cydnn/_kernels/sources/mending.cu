// Computes anew, by the definition, the outputs that a rewrite's zeros may have turned into NaN.
// A thread looks at the first of a run of channels at one pixel, since all of a run suffer together.
// The arrays are x or dy, the filter, and y or dx. Each has three spatial axes here.
// The numbers are alpha and the largest finite element, which some engines write for an infinity.

struct Geometry {
    Whole threads, spread;
    Divider runs, sizes[3];  // of the output
    Whole outputs, inputs;   // the channels of a group
    Whole input_sizes[3], window[3], padding[3], stride[3], dilation[3];
    Whole input_strides[5], filter_strides[5], output_strides[5];
    Whole group_step, first_tap;  // in the filter
};

// The input's position along an axis that a tap joins to the output's, or -1.
INLINE Whole source_of(const Geometry& g, int axis, Whole output, Whole tap) {
    const Whole shift = tap * g.dilation[axis] - g.padding[axis];
    if (BACKWARD && (output - shift) % g.stride[axis]) return -1;
    const Whole at = BACKWARD ? (output - shift) / g.stride[axis] : output * g.stride[axis] + shift;
    return at >= 0 && at < g.input_sizes[axis] ? at : -1;
}

INLINE Real sum_at(
    const Geometry& g, const Element* input, const Element* filter, const Whole (&pixel)[3]) {
    Real sum = 0;
    for (Whole taps = 0; taps < g.window[0] * g.window[1] * g.window[2]; ++taps) {
        Whole rest = taps, input_at = 0, filter_at = g.first_tap;
        bool inside = true;
        UNROLLED for (int axis = 2; axis >= 0; rest /= g.window[axis--]) {
            const Whole tap = rest % g.window[axis], at = source_of(g, axis, pixel[axis], tap);
            inside &= at >= 0;
            input_at += at * g.input_strides[2 + axis];
            filter_at += tap * g.filter_strides[2 + axis];
        }
        for (Whole c = 0; inside && c < g.inputs; ++c)
            sum += widen(input[input_at + c * g.input_strides[1]]) * widen(filter[filter_at + c * g.filter_strides[1]]);
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    Index image = thread_number();
    if (image >= Index(g.threads)) return;
    Whole first, pixel[3];
    if (CHANNELS_LAST) first = g.runs.take(image) * g.spread;
    UNROLLED for (int axis = 2; axis >= 0; --axis) pixel[axis] = g.sizes[axis].take(image);
    if (!CHANNELS_LAST) first = g.runs.take(image) * g.spread;
    Element* output = static_cast<Element*>(a.arrays[2]) + image * g.output_strides[0];
    UNROLLED for (int axis = 0; axis < 3; ++axis) output += pixel[axis] * g.output_strides[2 + axis];
    if (fabs(widen(output[first * g.output_strides[1]])) < Real(a.numbers[1].real)) return;

    for (Whole channel = first; channel < first + g.spread; ++channel) {
        const Whole group = channel / g.outputs;
        const Whole input_at = image * g.input_strides[0] + group * g.inputs * g.input_strides[1];
        const Whole filter_at = group * g.group_step + channel % g.outputs * g.filter_strides[0];
        const Real sum = sum_at(g, static_cast<const Element*>(a.arrays[0]) + input_at,
                                static_cast<const Element*>(a.arrays[1]) + filter_at, pixel);
        narrow(output[channel * g.output_strides[1]], Real(a.numbers[0].real) * sum);
    }
}
