// The register tile behind cdist and the searches.
//
// A block owns TILE_ROWS rows of x against TILE_COLUMNS rows of y. A warp owns WARP_ROWS rows of x,
// and a lane every 32nd row of y. So a value of x is one broadcast from shared memory, a warp
// writes whole lines of the result, and with few rows of x the other warps only help to load.

constexpr int WARP_ROWS = TILE_ROWS / (THREADS / WARP);
constexpr int LANE_COLUMNS = TILE_COLUMNS / WARP;
// Two blocks leave a thread 128 registers, which float64 tiles outgrow. So do long steps, whose
// arithmetic dwarfs the loading that a second block would hide.
template <typename T, typename Step>
constexpr int RESIDENT_BLOCKS = sizeof(T) == 4 && !Step::LONG ? 2 : 1;

// One of a thread's 32 pairs, and where it lies in the tile.
struct Pair {
    int r, c;

    static DEVICE Pair of_bit(int bit) { return {bit / LANE_COLUMNS, bit % LANE_COLUMNS}; }
    DEVICE int row() const { return warp_index() * WARP_ROWS + r; }
    DEVICE int column() const { return lane_index() + c * WARP; }
};

// The bits of `mark(pair)`, for those of this thread's pairs that a tile of this size has.
template <typename Mark> DEVICE u32 mark_pairs(int height, int width, Mark mark) {
    u32 marked = 0;
#pragma unroll
    for (int bit = 0; bit < WARP_ROWS * LANE_COLUMNS; ++bit) {
        const Pair pair = Pair::of_bit(bit);
        if (pair.row() < height && pair.column() < width) marked |= u32(mark(pair)) << bit;
    }
    return marked;
}

// Where this block's tile starts, in a grid over matrices of height x width pairs, and its size.
// Neighbouring blocks share their rows of y, which are then read from memory once.
struct Place {
    i64 matrix, row, column;
    int height, width;

    DEVICE Place(i64 rows, i64 columns) {
        const u32 down = (rows + TILE_ROWS - 1) / TILE_ROWS;
        const u32 across = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
        row = i64(blockIdx.x % down) * TILE_ROWS;
        column = i64(blockIdx.x / down % across) * TILE_COLUMNS;
        matrix = blockIdx.x / down / across;
        height = min(rows - row, i64(TILE_ROWS));
        width = min(columns - column, i64(TILE_COLUMNS));
    }
};

// Some rows of a row-major matrix. With `factors`, row i is multiplied by factors 2i and 2i + 1.
template <typename T> struct Rows {
    const T *data, *factors;
    i64 features;
    int count;

    DEVICE Rows(const T* matrix, i64 features, i64 first, int count, const T* all_factors = nullptr)
        : data(matrix + first * features), factors(all_factors ? all_factors + 2 * first : nullptr),
          features(features), count(count) {}
};

// PACKS packs of each of HEIGHT rows, in shared memory. The odd pack spreads rows over the banks.
template <typename T, int HEIGHT, int PACKS> struct Staged {
    Pack<T> packs[HEIGHT][PACKS + 1];

    // By the whole block, from feature `first` on. What the rows lack is zero.
    template <bool MAY_SCALE> DEVICE void fill(const Rows<T>& rows, i64 first) {
        constexpr int N = PACK<T>, STRIDE = THREADS / PACKS, TURNS = HEIGHT / STRIDE;
        const int row = threadIdx.x / PACKS, pack = threadIdx.x % PACKS;
        const int depth = int(min(rows.features - first, i64(PACKS * N))) - pack * N;
        const int remaining = depth > 0 ? rows.count - row : 0;
        const T* data = rows.data + row * rows.features + first + pack * N;
        // All the loads start before any is waited for.
        Pack<T> loaded[TURNS] = {};
        if (rows.features % N == 0 && is_aligned<N>(rows.data)) {
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn, data += STRIDE * rows.features)
                if (turn * STRIDE < remaining) loaded[turn] = load<N>(data);
        } else {
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn, data += STRIDE * rows.features)
#pragma unroll
                for (int i = 0; i < N; ++i)
                    if (turn * STRIDE < remaining && i < depth) loaded[turn][i] = data[i];
        }
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (MAY_SCALE && rows.factors && turn * STRIDE < remaining) {
                const Pack<T, 2> by = load<2>(rows.factors + 2 * row + 2 * turn * STRIDE);
#pragma unroll
                for (int i = 0; i < N; ++i) loaded[turn][i] = loaded[turn][i] * by[0] * by[1];
            }
            packs[row + turn * STRIDE][pack] = loaded[turn];
        }
    }
};

// Sums a tile, then does as `mark_pairs` with `mark(pair, sum)`.
template <typename T, typename Step, typename Mark>
DEVICE u32 sum_tile(const Rows<T>& x, const Rows<T>& y, T p, Mark mark) {
    // 128 bytes of each row at a time: a whole line of the cache.
    constexpr int PACKS = 8, DEPTH = PACKS * PACK<T>;
    // A float32 sum starts afresh every SUM_BLOCK terms, or its error would grow with the row.
    constexpr bool IN_BLOCKS = is_same<T, float> && is_same<typename Step::Combine, Sum>;
    __shared__ Staged<T, TILE_ROWS, PACKS> xs;
    __shared__ Staged<T, TILE_COLUMNS, PACKS> ys;
    const int first_row = warp_index() * WARP_ROWS, lane = lane_index();
    T sums[WARP_ROWS][LANE_COLUMNS] = {}, earlier[WARP_ROWS][LANE_COLUMNS] = {};

#pragma unroll 1
    for (i64 feature = 0; feature < x.features; feature += DEPTH) {
        if (feature) __syncthreads();
        xs.template fill<is_same<Step, Product>>(x, feature);
        ys.template fill<is_same<Step, Product>>(y, feature);
        __syncthreads();
        if (first_row >= x.count) continue;
        const int depth = min(x.features - feature, i64(DEPTH));
#pragma unroll 1
        for (int pack = 0; pack * PACK<T> < depth; ++pack) {
            Pack<T> b[LANE_COLUMNS];
#pragma unroll
            for (int c = 0; c < LANE_COLUMNS; ++c) b[c] = ys.packs[lane + c * WARP][pack];
#pragma unroll
            for (int r = 0; r < WARP_ROWS; ++r) {
                const Pack<T> a = xs.packs[first_row + r][pack];
#pragma unroll
                for (int i = 0; i < PACK<T>; ++i)
#pragma unroll
                    for (int c = 0; c < LANE_COLUMNS; ++c)
                        sums[r][c] = Step::add(sums[r][c], a[i], b[c][i], p);
            }
        }
        if (IN_BLOCKS && (feature + DEPTH) % SUM_BLOCK == 0) {
#pragma unroll
            for (int r = 0; r < WARP_ROWS; ++r)
#pragma unroll
                for (int c = 0; c < LANE_COLUMNS; ++c) earlier[r][c] += sums[r][c], sums[r][c] = 0;
        }
    }

    return mark_pairs(x.count, y.count, [&](Pair pair) {
        const T sum = sums[pair.r][pair.c];
        return mark(pair, IN_BLOCKS ? earlier[pair.r][pair.c] + sum : sum);
    });
}
