// The quantiser, on arrays shaped (outer, channels, inner).
//
// A GPU flushes subnormal float32 numbers to zero, and the results must match the CPU's. So
// wherever one could matter, the work is done on its bits, or in float64.

constexpr u32 SIGN = 0x80000000u;

DEVICE int magnitude_of(float value) { return __float_as_int(value) & MAGNITUDE; }

DEVICE double widened(float value) {
    if (magnitude_of(value) >= LEAST_NORMAL) return value;
    return magnitude_of(value) * (__float_as_int(value) < 0 ? -0x1p-149 : 0x1p-149);
}

DEVICE float narrowed(double value) {
    if (!(fabs(value) < 0x1p-126)) return float(value);
    const u32 sign = __double_as_longlong(value) < 0 ? SIGN : 0;
    return __uint_as_float(sign | u32(rint(fabs(value) * 0x1p149)));
}

// A conversion need not keep the sign of a NaN, which decides its code. So values come as bits.
DEVICE float value_of(u16 bits) { return f16{bits}; }
DEVICE float value_of(u64 bits) { return narrowed(__longlong_as_double(bits)); }

template <typename Bits>
__global__ void __launch_bounds__(THREADS)
    to_float32(const Bits* __restrict__ x, i64 size, u32* out) {
    const i64 at = grid_thread() * 4;
    if (at >= size) return;
    const Pack<Bits, 4> values = load_up_to<Bits, 4>(x + at, size - at);
    Pack<u32> results;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32 sign = values[i] >> (8 * sizeof(Bits) - 1) ? SIGN : 0;
        results[i] = sign | magnitude_of(value_of(values[i]));
    }
    store_up_to(out + at, size - at, results);
}

__global__ void __launch_bounds__(THREADS) to_float64(const float* x, i64 size, double* out) {
    if (grid_thread() < size) out[grid_thread()] = widened(x[grid_thread()]);
}

// ---- The largest magnitudes, as integers. Their atomic maximum is the same in any order. ----

DEVICE void keep_larger(Pack<int>& best, const int* bits, i64 count, int ceiling) {
    const Pack<int> pack = load_up_to<int, 4>(bits, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int magnitude = pack[i] & MAGNITUDE;
        best[i] = max(best[i], magnitude > ceiling ? 0 : magnitude);
    }
}

// Looking first spares most threads from queueing at one address.
DEVICE void publish(int* found, int best) {
    if (best > *static_cast<volatile int*>(found)) atomicMax(found, best);
}

// For a long inner axis. A run of it is cut into `pieces`, each read by `lanes` threads of a warp.
__global__ void __launch_bounds__(THREADS) run_maxima(
    const int* __restrict__ x, i64 runs, i64 channels, i64 inner, i64 pieces, int lanes,
    int ceiling, int* found) {
    const i64 group = grid_thread() / lanes, run = group / pieces;
    const int lane = threadIdx.x % lanes;
    const i64 start = (group - run * pieces) * lanes * LOADS * 4;
    const i64 end = run < runs ? min(start + lanes * LOADS * 4, inner) : 0;
    Pack<int> best = {};
#pragma unroll 4
    for (i64 at = start + lane * 4; at < end; at += lanes * 4)
        keep_larger(best, x + run * inner + at, end - at, ceiling);
    int largest = max(max(best[0], best[1]), max(best[2], best[3]));
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    if (lane == 0 && run < runs) publish(found + run % channels, largest);
}

// For a short inner axis. `stride` is a multiple of channels * inner, so a thread that steps by it
// keeps meeting the same four channels.
__global__ void __launch_bounds__(THREADS) column_maxima(
    const int* __restrict__ x, i64 size, i64 channels, i64 inner, i64 stride, int ceiling,
    int* found) {
    const i64 column = grid_thread() * 4;
    if (column >= stride) return;
    Pack<int> best = {};
#pragma unroll 4
    for (i64 at = column; at < size; at += stride)
        keep_larger(best, x + at, min(size - at, stride - column), ceiling);
#pragma unroll
    for (int i = 0; i < 4; ++i) publish(found + (column + i) / inner % channels, best[i]);
}

// ---- Codes ----

// NaN as the infinity of its sign, and subnormal numbers and -0 as +0.
DEVICE float cleaned(float value) {
    const int magnitude = magnitude_of(value);
    const u32 kept = u32(min(magnitude, INFINITY_BITS)) | (__float_as_uint(value) & SIGN);
    return __uint_as_float(magnitude < LEAST_NORMAL ? 0 : kept);
}

struct Encoder {
    float top;

    // Times +inf a negative value gives -inf, and zero gives NaN, which gets the top code.
    DEVICE float factor(float limit) const {
        const float scale = __fdiv_rn(top, cleaned(limit));
        return isinf(scale) ? fabsf(scale) : scale;
    }

    // fminf skips NaN. A product that is flushed would have rounded to 0 anyway.
    DEVICE int operator()(float value, float scale) const {
        return __float2int_rn(fmaxf(fminf(rounded_product(cleaned(value), scale), top), -top));
    }
};

// Out of line, or the compiler does its float64 steps for every element, and then discards them.
__device__ __noinline__ float times_subnormal(int code, float step) {
    return narrowed(code * widened(step));
}

// A float64 has over twice the bits of a float32, so rounding a quotient twice gives the same as
// rounding it once. The product is exact.
struct Decoder {
    float top;

    DEVICE float factor(float limit) const {
        return fabsf(limit) > 0x1p-100f ? __fdiv_rn(limit, top) : narrowed(widened(limit) / top);
    }

    DEVICE float operator()(int code, float step) const {
        if (magnitude_of(step) < LEAST_NORMAL) return times_subnormal(code, step);
        return rounded_product(float(code), step);
    }
};

// A block owns ROUNDS * THREADS packs of 4 elements, and a thread one pack in each round.
template <typename From, typename To, typename Step>
DEVICE void apply(
    const From* __restrict__ x, i64 size, const float* __restrict__ limits, i64 channels,
    i64 inner, To* out, Step step) {
    const i64 start = (i64(blockIdx.x) * ROUNDS * THREADS + threadIdx.x) * 4;
    Pack<From, 4> values[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const i64 at = min(start + round * THREADS * 4, size);
        values[round] = load_up_to<From, 4>(x + at, size - at);
    }
    float factor = step.factor(limits[0]);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const i64 at = start + round * THREADS * 4;
        if (at >= size) return;
        i64 channel = 0, left = size;  // `left` counts down the elements of this run.
        if (channels > 1) {
            const i64 run = at / inner;
            channel = run % channels, left = (run + 1) * inner - at;
            factor = step.factor(limits[channel]);
        }
        Pack<To, 4> results;
#pragma unroll
        for (int i = 0; i < 4; ++i, --left) {
            if (left == 0) {
                channel = channel + 1 < channels ? channel + 1 : 0, left = inner;
                factor = step.factor(limits[channel]);
            }
            results[i] = To(step(values[round][i], factor));
        }
        store_up_to(out + at, size - at, results);
    }
}

template <typename Code>
__global__ void __launch_bounds__(THREADS) encode(
    const float* x, i64 size, const float* limits, i64 channels, i64 inner, float top, Code* out) {
    apply(x, size, limits, channels, inner, out, Encoder{top});
}

template <typename Code>
__global__ void __launch_bounds__(THREADS) decode(
    const Code* x, i64 size, const float* limits, i64 channels, i64 inner, float top, float* out) {
    apply(x, size, limits, channels, inner, out, Decoder{top});
}
