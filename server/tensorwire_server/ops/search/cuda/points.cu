// The nearest few of points with up to N features, as in clouds. A block to each query would spend
// its time at barriers, so here a thread screens, scores and selects for its own query.

// A whole row in one thread's registers, padded with zeros.
template <int N> struct Held {
    double values[N];
};

// The bits of a team's `fold`, in which each lane sums four features and the rest add zeros.
template <int N, typename Combine, typename Add>
DEVICE double fold(const Held<N>& a, const Held<N>& b, Combine combine, Add add) {
    static_assert(N <= 8, "the sums of more lanes would meet in another order");
    double sums[2] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i / 4] = add(sums[i / 4], a.values[i], b.values[i]);
    return combine(sums[0], sums[1]);
}

// The grid is (queries, matrix). The block stages a tile of rows at a time, each of which is then
// one broadcast. `score_marked` in select.cu explains the arguments, and `ceiling_of` the `error`.
template <int N, typename Step>
__global__ void __launch_bounds__(TILE_COLUMNS, 1)
    nearest_points(const double* queries, i64 height, i64 features, int metric, double error,
                   const float* rows, i64 first_row, const i64* numbers, const i64* lengths,
                   i64 count, i64 first_tile, i64 tiles, i64 step, const u64* keep,
                   const i64* groups, const i64* query_groups, i64 first_own, double* limits, i64 k,
                   float* distances, i64* indices) {
    __shared__ Pack<float, N> points[TILE_COLUMNS];
    const bool present = grid_thread() < height;
    const i64 number = min(grid_thread(), height - 1), query = blockIdx.y * height + number;
    const i64 length = lengths ? lengths[blockIdx.y] : count;
    const Table table{distances + query * k, indices + query * k, k, true};
    Held<N> wide;
    Pack<float, N> narrow;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        wide.values[i] = i < features ? queries[query * features + i] : 0;
        narrow[i] = narrowed_exactly(wide.values[i]);
    }
    Entry bar = Entry::of(limits[query], NO_ROW);
    float ceiling;
    const auto tighten = [&] {
        if (Entry::of(table, k - 1) < bar) bar = Entry::of(table, k - 1);
        ceiling = point_ceiling<Step>(bar.distance(), true, metric, error);
    };
    tighten();

    const auto offer = [&](i64 place, const Pack<float, N>& point) {
        const i64 row = numbers ? numbers[place] : first_row + place;
        if (row == first_own + number || (keep && !(keep[place / 64] >> place % 64 & 1))) return;
        if (groups && groups[row] == query_groups[query]) return;
        Held<N> held;
#pragma unroll
        for (int i = 0; i < N; ++i) held.values[i] = point[i];
        const bool root = is_same<Step, Square> && metric == EUCLIDEAN;
        const double exact = root ? exact_norm(wide, held, 2) : fold<Step>(wide, held);
        const Entry entry = Entry::of(float(exact), row);
        if (!(entry < bar)) return;
        int at = k - 1;
        for (; at > 0 && entry < Entry::of(table, at - 1); --at)
            table.set(at, table.distance(at - 1), table.indices[at - 1]);
        table.set(at, entry.distance(), entry.row);
        tighten();
    };

    for (i64 tile = 0; tile < tiles; ++tile) {
        const i64 start = Stage{count, first_tile, tiles, step}.start(tile);
        if (start >= length) continue;
        const i64 own = blockIdx.y * count + min(start + threadIdx.x, length - 1);
        __syncthreads();
        points[threadIdx.x] = load_up_to<float, N>(rows + own * features, features);
        __syncthreads();
        // Testing 32 rows before offering any keeps the warp together, and its loads in flight.
        const int columns = present ? min(length - start, i64(TILE_COLUMNS)) : 0;
        for (int first = 0; first < columns; first += 32) {
            u32 marked = mark_points<Step>(narrow, points + first, ceiling);
            if (columns - first < 32) marked &= (1u << (columns - first)) - 1;
            while (marked) {
                // An offer may have tightened the ceiling. A lane skips what that rules out before
                // the warp meets again, so the warp makes only as many offers as its busiest lane.
                int column;
                bool near;
                do {
                    column = first + __ffs(marked) - 1, marked &= marked - 1;
                    near = may_be_near<Step>(narrow, points[column], ceiling);
                } while (marked && !near);
                if (near) offer(start + column, points[column]);
            }
        }
    }
    if (present) limits[query] = bar.distance();
}
