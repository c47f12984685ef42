// Rows of a matrix, read by a warp in packs of neighbouring features.

// The sample of this thread's warp, in a grid with a warp for each.
DEVICE i64 grid_warp() { return grid_thread() / WARP; }

// Each lane names a node, or none by a negative number, and gets <weight[node], x>. The whole
// warp reads one row after another, so every load is coalesced.
template <typename T, typename W>
DEVICE T dot_of_lane(i64 node, const W* weight, const T* x, i64 features) {
    T mine = 0;
    for (u32 owners = __ballot_sync(ALL_LANES, node >= 0); owners; owners &= owners - 1) {
        const int owner = __ffs(owners) - 1;
        const W* row = weight + __shfl_sync(ALL_LANES, node, owner) * features;
        T sum = 0;
        for (i64 at = lane_index() * SPAN; at < features; at += WARP * SPAN) {
            const auto left = load_up_to<T, SPAN>(row + at, features - at);
            const auto right = load_up_to<T, SPAN>(x + at, features - at);
#pragma unroll
            for (int i = 0; i < SPAN; ++i) sum += left[i] * right[i];
        }
        sum = warp_sum(sum);
        if (lane_index() == owner) mine = sum;
    }
    return mine;
}

// total += factor * the first `count` elements at `values`.
template <typename T>
DEVICE void add_scaled(Pack<T, SPAN>& total, T factor, const T* values, i64 count) {
    const auto pack = load_up_to<T, SPAN>(values, count);
#pragma unroll
    for (int i = 0; i < SPAN; ++i) total[i] += factor * pack[i];
}

// Writes `count` elements of `total` to `out`, added to what it held if `keep`.
template <typename T> DEVICE void deliver(Pack<T, SPAN> total, T* out, i64 count, bool keep) {
    if (keep) add_scaled(total, T(1), out, count);
    store_up_to(out, count, total);
}

// out = the sum of factors[j] * weight[path[j]] along a path. A lane owns every 32nd pack of out.
template <typename T>
DEVICE void sum_along(const i64* path, const T* factors, i64 width, const T* weight, i64 features,
                      T* out, bool keep) {
    for (i64 at = lane_index() * SPAN; at < features; at += WARP * SPAN) {
        Pack<T, SPAN> total{};
        for (i64 j = 0; j < width && path[j] >= 0; ++j)
            add_scaled(total, factors[j], weight + path[j] * features + at, features - at);
        deliver(total, out + at, features - at, keep);
    }
}
