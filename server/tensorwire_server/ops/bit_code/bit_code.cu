// The operations along a code. Paths are rows of `width` steps, padded with node -1 and bit 0.

// A thread owns a step. In heap order from 1, each halving of a leaf is a step up.
__global__ void __launch_bounds__(THREADS)
simple_steps(const i64* labels, u64 classes, i64 size, i64 width, i64* nodes, u8* bits) {
    const i64 step = grid_thread();
    if (step >= size) return;
    const u64 below = (u64(labels[step / width]) + classes) >> (step % width);
    nodes[step] = i64(below >> 1) - 1;
    bits[step] = below > 1 ? below & 1 : 0;
}

// A warp owns a path, and a lane every 32nd step of it.
__global__ void __launch_bounds__(THREADS) end_paths(i64 samples, i64 width, i64* nodes, u8* bits) {
    const i64 sample = grid_warp();
    if (sample >= samples) return;
    bool ended = false;
    for (i64 first = 0; first < width; first += WARP) {
        const i64 j = first + lane_index(), step = sample * width + j;
        const u32 negative = __ballot_sync(ALL_LANES, j < width && nodes[step] < 0);
        const u32 up_to_mine = ALL_LANES >> (WARP - 1 - lane_index());
        if (j < width && (ended || negative & up_to_mine)) nodes[step] = -1, bits[step] = 0;
        ended |= negative != 0;
    }
}

// A thread owns a step.
template <typename T>
__global__ void __launch_bounds__(THREADS)
add_entries(const i64* nodes, i64 size, const T* vec, T* tmat) {
    const i64 step = grid_thread();
    if (step < size && nodes[step] >= 0) tmat[step] += vec[nodes[step]];
}

// A warp owns a path, and a lane every 32nd step of it.
template <typename T>
__global__ void __launch_bounds__(THREADS)
sum_set_steps(const u8* bits, i64 samples, i64 width, const T* tmat, double scale, T* sums) {
    const i64 sample = grid_warp();
    if (sample >= samples) return;
    double total = 0;
    for (i64 step = sample * width + lane_index(); step < (sample + 1) * width; step += WARP)
        if (bits[step]) total += tmat[step];
    total = warp_sum(total);
    if (lane_index() == 0) sums[sample] = T(scale * total);
}

// A warp owns a path, and a lane every 32nd step of it.
template <typename T>
__global__ void __launch_bounds__(THREADS)
add_dots(const i64* nodes, i64 samples, i64 width, const T* weight, i64 features, const T* x,
         T* tmat) {
    const i64 sample = grid_warp();
    if (sample >= samples) return;
    for (i64 first = 0; first < width; first += WARP) {
        const i64 j = first + lane_index(), step = sample * width + j;
        const i64 node = j < width ? nodes[step] : -1;
        const T dot = dot_of_lane(node, weight, x + sample * features, features);
        if (node >= 0) tmat[step] += dot;
    }
}

// A warp owns a row of x.
template <typename T>
__global__ void __launch_bounds__(THREADS)
add_rows(const i64* nodes, i64 samples, i64 width, const T* weight, i64 features, const T* tmat,
         T* x) {
    const i64 sample = grid_warp(), path = sample * width;
    if (sample < samples)
        sum_along(nodes + path, tmat + path, width, weight, features, x + sample * features, true);
}

// A thread owns one pack of features in one tile of sorted terms, and neighbours own neighbouring
// packs. The first run of a tile may have begun in the one before, so it goes to `carries`.
template <typename T>
__global__ void __launch_bounds__(THREADS)
add_runs(const i64* targets, const i64* sources, const T* factors, i64 terms, const T* x,
         i64 features, T* out, T* carries, bool keep, i64 first_tile, i64 last_tile) {
    const i64 packs = (features + SPAN - 1) / SPAN;
    const i64 tile = first_tile + grid_thread() / packs, at = grid_thread() % packs * SPAN;
    if (tile >= last_tile) return;
    const i64 end = terms < (tile + 1) * SUM_TILE ? terms : (tile + 1) * SUM_TILE;
    bool carried = tile > 0;
    Pack<T, SPAN> total{};
    for (i64 term = tile * SUM_TILE; term < end; ++term) {
        add_scaled(total, factors[term], x + sources[term] * features + at, features - at);
        if (term + 1 < end && targets[term + 1] == targets[term]) continue;
        T* row = carried ? carries + (tile - 1) * features : out + targets[term] * features;
        deliver(total, row + at, features - at, keep && !carried);
        total = {};
        carried = false;
    }
}
