// Rounds floats to a narrower type, and tells whether a finite one overflowed.

#ifdef __CUDACC_RTC__
DEVICE u16 half_bits_of(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u16 half_bits_of(double value) {
    u16 bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}
#endif

template <typename From, typename To>
__global__ void __launch_bounds__(THREADS)
    narrow(const From* __restrict__ x, i64 size, To* __restrict__ out, int* lost) {
    const i64 at = grid_thread() * SPAN;
    if (at >= size) return;
    const Pack<From, SPAN> values = load_up_to<From, SPAN>(x + at, size - at);
    Pack<To, SPAN> results;
    bool overflowed = false;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
        if constexpr (is_same<To, f16>) results[i] = f16{half_bits_of(values[i])};
        else results[i] = To(values[i]);
        overflowed |= isinf(float(results[i])) && isfinite(values[i]);
    }
    store_up_to(out + at, size - at, results);
    if (overflowed) atomicOr(lost, 1);
}
