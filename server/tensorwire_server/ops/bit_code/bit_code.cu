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
    for (i64 first = tile * SUM_TILE; first < end; first += TERMS_AHEAD) {
        // The sum is in order, but its loads need not wait for each other.
        Pack<T, SPAN> rows[TERMS_AHEAD];
        T scales[TERMS_AHEAD];
        i64 nodes[TERMS_AHEAD + 1];
#pragma unroll
        for (int i = 0; i <= TERMS_AHEAD; ++i) nodes[i] = first + i < end ? targets[first + i] : -1;
#pragma unroll
        for (int i = 0; i < TERMS_AHEAD; ++i) {
            const i64 term = min(first + i, end - 1);
            scales[i] = factors[term];
            rows[i] = load_up_to<T, SPAN>(x + sources[term] * features + at, features - at);
        }
#pragma unroll
        for (int i = 0; i < TERMS_AHEAD; ++i) {
            if (first + i >= end) break;
#pragma unroll
            for (int j = 0; j < SPAN; ++j) total[j] += scales[i] * rows[i][j];
            if (nodes[i + 1] == nodes[i]) continue;
            T* row = carried ? carries + (tile - 1) * features : out + nodes[i] * features;
            deliver(total, row + at, features - at, keep && !carried);
            total = {};
            carried = false;
        }
    }
}

// The keys that sort steps by node and then by place, and the count of those that are padding.
__global__ void __launch_bounds__(THREADS)
sorting_keys(const i64* nodes, i64 size, int shift, i64* keys, u64* padding) {
    const i64 step = grid_thread();
    if (step < size) keys[step] = i64(u64(nodes[step]) << shift) | step;
    const int count = __syncthreads_count(step < size && nodes[step] < 0);
    if (threadIdx.x == 0 && count) atomicAdd(padding, u64(count));
}

// Makes sorted keys into terms, and leaves the targets in their place. A thread owns a term.
template <typename T>
__global__ void __launch_bounds__(THREADS)
unpack_terms(i64* keys, i64 size, int shift, i64 width, const T* tmat, i64* sources, T* factors) {
    const i64 term = grid_thread();
    if (term >= size) return;
    const i64 step = keys[term] & ((1ll << shift) - 1);
    keys[term] >>= shift;
    sources[term] = step / width, factors[term] = tmat[step];
}

// The terms that add each tile's carry to the node of its first run. A thread owns a carry.
template <typename T>
__global__ void __launch_bounds__(THREADS)
carry_terms(const i64* earlier, i64 size, i64* targets, i64* sources, T* factors) {
    const i64 carry = grid_thread();
    if (carry >= size) return;
    targets[carry] = earlier[(carry + 1) * SUM_TILE], sources[carry] = carry, factors[carry] = 1;
}

// Raises `largest` to the largest node. A thread owns every so many steps.
__global__ void __launch_bounds__(THREADS) largest_node(const i64* nodes, i64 size, i64* largest) {
    i64 most = -1;
    for (i64 step = grid_thread(); step < size; step += grid_threads())
        most = max(most, nodes[step]);
    most = warp_reduce(most, Max{});
    if (lane_index() == 0) atomicMax(largest, most);
}
