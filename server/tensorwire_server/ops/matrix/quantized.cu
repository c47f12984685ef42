// A few rows of codes times a matrix of them, in either layout. Sums are exact integers, so the
// order of the atomic additions does not matter. Threads that need the same part of the matrix for
// different rows of x are neighbours, so it comes from memory once.

DEVICE void add_to(i64* sum, i64 term) { atomicAdd(reinterpret_cast<u64*>(sum), u64(term)); }

// A product of bytes has 15 bits, so 2^16 of them fit an int.
template <typename Code> struct SumOf { using Type = i64; };
template <> struct SumOf<i8> { using Type = int; };

template <typename Code> DEVICE i64 dot_of_packs(const Code* a, const Code* b, i64 count) {
    constexpr int N = PACK<Code>;
    if constexpr (is_same<Code, i8>) {
        if (count >= N && is_aligned<N>(a) && is_aligned<N>(b)) {
            const Pack<int> left = load<4>(reinterpret_cast<const int*>(a));
            const Pack<int> right = load<4>(reinterpret_cast<const int*>(b));
            int sum = 0;
#pragma unroll
            for (int i = 0; i < 4; ++i) sum = dot_bytes(left[i], right[i], sum);
            return sum;
        }
    }
    const Pack<int, N> left = load_up_to<int, N>(a, count), right = load_up_to<int, N>(b, count);
    typename SumOf<Code>::Type sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += left[i] * right[i];
    return sum;
}

// y is (columns, depth). A warp owns DOT_DEPTH of one row of x times one row of y.
template <typename Code>
__global__ void __launch_bounds__(THREADS) dots(
    const Code* __restrict__ x, i64 rows, i64 depth, const Code* __restrict__ y, i64 columns,
    i64* sums) {
    const i64 warp = grid_thread() / WARP, i = warp % rows, j = warp / rows % columns;
    const i64 start = warp / rows / columns * DOT_DEPTH, end = min(start + DOT_DEPTH, depth);
    if (start >= depth) return;
    i64 sum = 0;
#pragma unroll 4
    for (i64 k = start + lane_index() * PACK<Code>; k < end; k += WARP * PACK<Code>)
        sum += dot_of_packs(x + i * depth + k, y + j * depth + k, end - k);
    sum = warp_sum(sum);
    if (lane_index() == 0) add_to(sums + i * columns + j, sum);
}

// y is (depth, stride), of which `columns` count, from `first` on. A thread owns SPAN of them, over
// ROWS_DEPTH rows of y, for one row of x.
template <typename Code>
__global__ void __launch_bounds__(THREADS) weighted_rows(
    const Code* __restrict__ x, i64 rows, i64 depth, const Code* __restrict__ y, i64 stride,
    i64 first, i64 columns, i64* sums) {
    const i64 i = blockIdx.x % rows, thread = blockIdx.x / rows * THREADS + threadIdx.x;
    const i64 spans = (columns + SPAN - 1) / SPAN, j = thread % spans * SPAN;
    const i64 start = thread / spans * ROWS_DEPTH, end = min(start + ROWS_DEPTH, depth);
    if (start >= depth) return;
    typename SumOf<Code>::Type totals[SPAN] = {};
#pragma unroll 8
    for (i64 k = start; k < end; ++k) {
        const Pack<int, SPAN> codes = load_up_to<int, SPAN>(y + k * stride + first + j, columns - j);
        const int factor = x[i * depth + k];
#pragma unroll
        for (int n = 0; n < SPAN; ++n) totals[n] += factor * codes[n];
    }
#pragma unroll
    for (int n = 0; n < SPAN; ++n)
        if (j + n < columns) add_to(sums + i * columns + j + n, totals[n]);
}

// ---- A few rows of floats times the codes ----
// Float sums depend on their order, so each piece of the depth has its own, in `parts`, which is
// (pieces, rows, columns). The threads own what they do above.

template <typename T, typename Code>
__global__ void __launch_bounds__(THREADS) float_dots(
    const T* __restrict__ x, i64 rows, i64 depth, const Code* __restrict__ y, i64 columns,
    T* parts) {
    constexpr int N = PACK<Code>;
    const i64 warp = grid_thread() / WARP, i = warp % rows, j = warp / rows % columns;
    const i64 piece = warp / rows / columns, start = piece * DOT_DEPTH;
    const i64 end = min(start + DOT_DEPTH, depth);
    if (start >= depth) return;
    T sum = 0;
#pragma unroll 2
    for (i64 k = start + lane_index() * N; k < end; k += WARP * N) {
        const Pack<T, N> factors = load_up_to<T, N>(x + i * depth + k, end - k);
        const Pack<T, N> codes = load_up_to<T, N>(y + j * depth + k, end - k);
#pragma unroll
        for (int n = 0; n < N; ++n) sum += factors[n] * codes[n];
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) parts[(piece * rows + i) * columns + j] = sum;
}

// Without a least number of blocks, the compiler spills registers to fit more of them.
template <typename T, typename Code>
__global__ void __launch_bounds__(THREADS, 4) float_weighted_rows(
    const T* __restrict__ x, i64 rows, i64 depth, const Code* __restrict__ y, i64 stride,
    i64 first, i64 columns, T* parts) {
    const i64 i = blockIdx.x % rows, thread = blockIdx.x / rows * THREADS + threadIdx.x;
    const i64 spans = (columns + SPAN - 1) / SPAN, j = thread % spans * SPAN;
    const i64 piece = thread / spans, start = piece * ROWS_DEPTH;
    const i64 end = min(start + ROWS_DEPTH, depth);
    if (start >= depth) return;
    Pack<T, SPAN> totals = {};
#pragma unroll 8
    for (i64 k = start; k < end; ++k) {
        const Pack<T, SPAN> codes = load_up_to<T, SPAN>(y + k * stride + first + j, columns - j);
        const T factor = x[i * depth + k];
#pragma unroll
        for (int n = 0; n < SPAN; ++n) totals[n] += factor * codes[n];
    }
    store_up_to(parts + (piece * rows + i) * columns + j, columns - j, totals);
}
