// total = the sum of `count` dense arrays, which lie `step` elements apart, + beta * total.
// The arrays are (parts, total), and the number is beta.

struct Geometry {
    Whole size, count, step;
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const Arguments a, const Geometry g) {
    const Index at = thread_number();
    if (at >= Index(g.size)) return;
    const Element* parts = static_cast<const Element*>(a.arrays[0]);
    Element* total = static_cast<Element*>(a.arrays[1]);
    const Real beta = a.numbers[0].real;
    Real sum = beta ? beta * widen(total[at]) : Real(0);
    for (Whole part = 0; part < g.count; ++part) sum += widen(parts[part * g.step + at]);
    narrow(total[at], sum);
}
