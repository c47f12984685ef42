// cdist on matrices of height x width pairs, whose rows lie `stride` apart in `out`.
//
// The fast kernels write NaN for a distance that they cannot vouch for, and count those in
// `doubts`, tile by tile. Later kernels read the count themselves, so the host never waits.

template <typename T> DEVICE T* corner(T* out, const Place& tile, i64 height, i64 stride) {
    return out + (tile.matrix * height + tile.row) * stride + tile.column;
}

DEVICE void count_doubts(u32 doubtful, int* doubts) {
    if (doubtful) atomicAdd(&doubts[blockIdx.x], __popc(doubtful));
}

// By direct sums. With `tolerated`, it redoes only the tiles that have more doubts than that.
template <typename T, typename Step>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<T, Step>)
    direct_distances(const T* x, const T* y, const T* x_factors, const T* y_factors, i64 features,
                     int metric, T p, int tolerated, i64 height, i64 width, T* out, i64 stride,
                     int* doubts) {
    if (tolerated && doubts[blockIdx.x] <= tolerated) return;
    __syncthreads();
    if (threadIdx.x == 0) doubts[blockIdx.x] = 0;
    const Place tile(height, width);
    const Rows<T> xs(x, features, tile.matrix * height + tile.row, tile.height, x_factors);
    const Rows<T> ys(y, features, tile.matrix * width + tile.column, tile.width, y_factors);
    out = corner(out, tile, height, stride);
    const u32 doubtful = sum_tile<T, Step>(xs, ys, p, [&](Pair pair, T sum) {
        return isnan(out[pair.row() * stride + pair.column()] = Step::finish(sum, metric, p));
    });
    count_doubts(doubtful, doubts);
}

// From the inner products of points, which are in `out`, and their squared lengths.
//
// A product errs by γ |a| |b|, so d² = |a|² + |b|² - 2<a, b> errs by γ (|a|² + |b|²). It stands
// where it is at least half that sum. Then d errs by γ, which sums in blocks keep below 1e-5.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    distances_from_products(const T* __restrict__ x_squares, const T* __restrict__ y_squares,
                            int metric, i64 height, i64 width, T* out, i64 stride, int* doubts) {
    if (threadIdx.x == 0) doubts[blockIdx.x] = 0;
    __syncthreads();
    const Place tile(height, width);
    out = corner(out, tile, height, stride);
    // All the loads start before the first store, which they might otherwise have to wait for.
    T products[WARP_ROWS][LANE_COLUMNS] = {};
    mark_pairs(tile.height, tile.width, [&](Pair pair) {
        products[pair.r][pair.c] = out[pair.row() * stride + pair.column()];
        return false;
    });
    const auto distance = [&](Pair pair) {
        const T product = products[pair.r][pair.c];
        if (metric == COSINE || metric == NEG_DOT) return Product::finish(product, metric, T(2));
        const T lengths = x_squares[tile.row + pair.row()] + y_squares[tile.column + pair.column()];
        const T square = lengths - 2 * product;
        return Square::finish(2 * square >= lengths ? square : not_a_number<T>(), metric, T(2));
    };
    const u32 doubtful = mark_pairs(tile.height, tile.width, [&](Pair pair) {
        return isnan(out[pair.row() * stride + pair.column()] = distance(pair));
    });
    count_doubts(doubtful, doubts);
}

// Replaces each NaN by the exact distance, which may be NaN again. A team looks at TEAM entries
// at a time, and works on each doubtful one together.
template <typename T>
__global__ void __launch_bounds__(THREADS, 2)
    settle_doubts(const T* x, const T* y, int type, i64 features, int metric, double p, i64 height,
                  i64 width, T* out, i64 stride, const int* doubts) {
    if (!doubts[blockIdx.x]) return;
    const Place tile(height, width);
    out = corner(out, tile, height, stride);
    for (int at = threadIdx.x; at < tile.height * TILE_COLUMNS; at += THREADS) {
        const int row = at / TILE_COLUMNS, column = at % TILE_COLUMNS;
        const bool doubtful = column < tile.width && isnan(out[row * stride + column]);
        u32 lanes = __ballot_sync(ALL_LANES, doubtful) & team_mask();
        for (; lanes; lanes &= lanes - 1) {
            const int theirs = column - lane_index() + __ffs(lanes) - 1;
            const Row a{x, type, tile.matrix * height + tile.row + row, features};
            const Row b{y, type, tile.matrix * width + tile.column + theirs, features};
            const double distance = exact_distance(a, b, metric, p);
            if (column == theirs) out[row * stride + column] = distance;
        }
    }
}

// Sets `differ` unless x and y hold the same numbers. A NaN equals a NaN here.
__global__ void __launch_bounds__(THREADS)
    flag_difference(const void* x, int x_type, const void* y, int y_type, i64 count, int* differ) {
    for (i64 at = 4 * grid_thread(); at < count; at += 4 * grid_threads()) {
        const Four a = load_four(x, x_type, at, count - at), b = load_four(y, y_type, at, count - at);
        for (int i = 0; i < 4; ++i)
            if (a[i] != b[i] && !(isnan(a[i]) && isnan(b[i]))) return void(atomicOr(differ, 1));
    }
}

// Unless `differ` is set, copies what is above the diagonal of each square matrix to below it. A
// block moves WARP x WARP squares through shared memory, so that reads and writes are coalesced.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    mirror(T* out, i64 matrices, i64 size, const int* differ) {
    if (*differ) return;
    __shared__ T square[WARP][WARP + 1];
    const i64 across = (size + WARP - 1) / WARP;
    const int lane = lane_index();
    for (i64 number = blockIdx.x; number < matrices * across * across; number += gridDim.x) {
        const i64 top = number / across % across * WARP, left = number % across * WARP;
        if (left > top) continue;
        T* matrix = out + number / across / across * size * size;
        __syncthreads();
        for (int i = warp_index(); i < WARP; i += THREADS / WARP)
            if (left + i < top + lane && top + lane < size)
                square[i][lane] = matrix[(left + i) * size + top + lane];
        __syncthreads();
        for (int i = warp_index(); i < WARP; i += THREADS / WARP)
            if (left + lane < top + i && top + i < size)
                matrix[(top + i) * size + left + lane] = square[lane][i];
    }
}
