// One side of cdist's gradient: out[i] = Σ_j weight[i, j] slope(own[i], other[j]). Every distance
// is symmetric, so the other side is the same sum with the roles swapped.

// What a pair's term needs, beside the two coordinates.
template <typename T> struct PairFactors {
    T weight, scale;
};

// A slope has `factors`, which runs once for each pair, and `add`, for each of its coordinates.
struct UsesNoDistance {
    static constexpr bool LONG = false;
    template <typename T>
    static DEVICE PairFactors<T> factors(T weight, const T* distance) {
        return {weight, 0};
    }
};

struct UsesDistance {
    static constexpr bool LONG = true;
    // A pair at distance 0 adds nothing, and one at NaN spoils its whole row.
    template <typename T> static DEVICE PairFactors<T> factors(T weight, const T* distance) {
        if (*distance == 0) return {0, 1};
        return {isnan(*distance) ? *distance : weight, *distance};
    }
};

template <typename T> DEVICE T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

// p = 2, or without distances its square.
struct LinearSlope {
    static constexpr bool LONG = false;
    // Weight over distance might leave the range, but a gap over its distance is at most 1. The few
    // distances with no normal reciprocal hand a power of two to the weight.
    template <typename T> static DEVICE PairFactors<T> factors(T weight, const T* distance) {
        if (!distance) return {weight, 2};
        const PairFactors<T> pair = UsesDistance::factors(weight, distance);
        constexpr T LEAST = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
        const T shift = pair.scale < LEAST ? T(0x1p52) : pair.scale > 1 / LEAST ? T(0.25) : T(1);
        return {pair.weight * shift, 1 / (pair.scale * shift)};
    }
    template <typename T> static DEVICE T add(T sum, T own, T other, PairFactors<T> pair, T p) {
        return fma((own - other) * pair.scale, pair.weight, sum);
    }
};

// p = 1.
struct SignSlope : UsesNoDistance {
    template <typename T> static DEVICE T add(T sum, T own, T other, PairFactors<T> pair, T p) {
        return own - other == 0 ? sum : fma(sign(own - other), pair.weight, sum);
    }
};

// p = infinity.
struct TiedSlope : UsesDistance {
    template <typename T> static DEVICE T add(T sum, T own, T other, PairFactors<T> pair, T p) {
        const T gap = own - other;
        return fma(fabs(gap) == pair.scale ? copysign(T(1), gap) : T(0), pair.weight, sum);
    }
};

struct PowerSlope : UsesDistance {
    template <typename T> static DEVICE T add(T sum, T own, T other, PairFactors<T> pair, T p) {
        const T gap = own - other, share = Min{}(fabs(gap) / pair.scale, T(1));
        // Half of the power goes to the weight, which may bring back a slope that would underflow.
        const T root = p == 1 ? T(1) : power(share, (p - 1) / 2);  // p may have been rounded to 1.
        return gap == 0 && p <= 1 ? sum : fma(copysign(root, gap), root * pair.weight, sum);
    }
};

// neg_dot, and cosine by its rows at length 1.
struct ProductSlope : UsesNoDistance {
    template <typename T> static DEVICE T add(T sum, T own, T other, PairFactors<T> pair, T p) {
        return fma(-other, pair.weight, sum);
    }
};

// A block owns TILE_ROWS own rows and 32 packs of features, a warp WARP_ROWS of those rows, and a
// lane every 32nd feature. Block z takes the zth `run` of the other rows, and has a part of `out`
// to itself: `out` is (runs, matrices, own_count, features). Pair (i, j) is i own_step + j
// other_step into its matrix of `weights` and of `distances`.
template <typename T, typename Slope>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<T, Slope>)
    sum_slopes(const T* own, const T* other, const T* other_factors, const T* weights,
               const T* distances, T p, u32 matrices, int own_count, int other_count, i64 features,
               int own_step, int other_step, int run, T* out) {
    constexpr int N = PACK<T>;
    __shared__ Staged<T, SLOPE_ROWS, WARP> others;
    __shared__ PairFactors<T> of_pairs[SLOPE_ROWS][TILE_ROWS];
    const u32 row_tiles = (own_count + TILE_ROWS - 1) / TILE_ROWS;
    const int top = blockIdx.x % row_tiles * TILE_ROWS, warp_row = warp_index() * WARP_ROWS;
    const i64 matrix = blockIdx.x / row_tiles % matrices;
    const i64 first_feature = i64(blockIdx.x / row_tiles / matrices) * WARP * N;
    // This thread's first element, and how far the matrix goes on from there.
    const i64 start =
        (matrix * own_count + top + warp_row) * features + first_feature + lane_index();
    const int rows = own_count - top - warp_row;
    const int depth = min(features - first_feature, i64(WARP * N)) - lane_index();
    const auto each_element = [&](auto visit) {
#pragma unroll
        for (int r = 0; r < WARP_ROWS; ++r)
#pragma unroll
            for (int i = 0; i < N; ++i)
                if (r < rows && i * WARP < depth) visit(r, i, start + r * features + i * WARP);
    };

    T mine[WARP_ROWS][N] = {}, sums[WARP_ROWS][N] = {};
    each_element([&](int r, int i, i64 at) { mine[r][i] = own[at]; });
    const int begin = blockIdx.z * run, end = min(begin + run, other_count);
#pragma unroll 1
    for (int first = begin; first < end; first += SLOPE_ROWS) {
        const int count = min(end - first, SLOPE_ROWS);
        const Rows<T> some(other, features, matrix * other_count + first, count, other_factors);
        __syncthreads();
        others.template fill<is_same<Slope, ProductSlope>>(some, first_feature);
#pragma unroll 1
        for (int at = threadIdx.x; at < SLOPE_ROWS * TILE_ROWS; at += THREADS) {
            const int i = at / SLOPE_ROWS, j = at % SLOPE_ROWS;
            const i64 pair = matrix * own_count * other_count + i64(top + i) * own_step +
                             i64(first + j) * other_step;
            const T* distance = distances ? distances + pair : nullptr;
            const bool exists = top + i < own_count && j < count;
            of_pairs[j][i] = exists ? Slope::factors(weights[pair], distance) : PairFactors<T>{0, 1};
        }
        __syncthreads();
        if (rows <= 0 || depth <= 0) continue;
#pragma unroll 1
        for (int j = 0; j < count; ++j) {
            const T* theirs = reinterpret_cast<const T*>(others.packs[j]) + lane_index();
#pragma unroll
            for (int r = 0; r < WARP_ROWS; ++r) {
                const PairFactors<T> pair = of_pairs[j][warp_row + r];
#pragma unroll
                for (int i = 0; i < N; ++i)
                    sums[r][i] = Slope::add(sums[r][i], mine[r][i], theirs[i * WARP], pair, p);
            }
        }
    }
    out += i64(blockIdx.z) * matrices * own_count * features;
    each_element([&](int r, int i, i64 at) { out[at] = sums[r][i]; });
}

// Turns a gradient by rows at length 1 into one by the rows themselves: only turning them counts.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    through_normalising(const T* rows, const T* factors, i64 count, i64 features, T* gradient) {
    const i64 number = grid_thread() / TEAM;
    if (number >= count) return;
    rows += number * features, gradient += number * features;
    const T scale = factors[2 * number], inverse = factors[2 * number + 1];
    double along = 0;
    for (i64 i = team_lane(); i < features; i += TEAM)
        along += rows[i] * scale * inverse * gradient[i];
    const T radial = team_reduce(along, Sum{});
    for (i64 i = team_lane(); i < features; i += TEAM)
        gradient[i] = (gradient[i] - rows[i] * scale * inverse * radial) * inverse * scale;
}
