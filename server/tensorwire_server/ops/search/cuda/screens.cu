// Screens: each lists, for every query, the rows of a tile that it cannot prove to be too far.
// The test sits in the tile's epilogue, so no distance is written to memory.

// Each query's candidates, as places in the tile. A count goes on past the capacity, so that the
// host can tell that a list is incomplete.
struct Lists {
    const bool* keep;
    int* places;
    int* counts;
    int capacity;

    DEVICE void admit(u32 marked, const Place& tile, int first_place) const {
        for (; marked; marked &= marked - 1) {
            const Pair pair = Pair::of_bit(__ffs(marked) - 1);
            const i64 query = tile.row + pair.row();
            const int place = first_place + tile.column + pair.column();
            if (keep && !keep[place]) continue;
            const int slot = atomicAdd(&counts[query], 1);
            if (slot < capacity) places[query * capacity + slot] = place;
        }
    }
};

// No less than any float64 distance that rounds to `limit` or below, in float32 if `single`.
DEVICE double reach_of(double limit, bool single) {
    // Whatever lies below the least float32 rounds to minus infinity.
    limit = Max{}(limit, single ? -0x1.fffffep127 : limit);
    return limit + fabs(limit) * (single ? 0x1p-23 : 0x1p-52) + (single ? 0x1p-126 : 0x1p-1022);
}

// For p-norms and sqeuclidean. A distance d that is not in doubt has d (1 - error) at or below the
// exact routine's: see `direct_error`. Underflow only lowers d, and d overflows only if the ceiling
// does too, or is passed.
template <typename T, typename Step>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<T, Step>)
    screen_directly(const T* queries, const T* rows, i64 features, int metric, T p, double error,
                    i64 height, i64 width, const double* limits, bool single,
                    int first_place, const bool* keep, int* places, int* counts, int capacity) {
    __shared__ T ceilings[TILE_ROWS];
    const Place tile(height, width);
    if (threadIdx.x < tile.height) {
        const double reach = reach_of(limits[tile.row + threadIdx.x], single);
        ceilings[threadIdx.x] = error < 1 ? T(reach / (1 - error)) : infinity<T>();
    }
    __syncthreads();
    const Rows<T> xs(queries, features, tile.row, tile.height);
    const Rows<T> ys(rows, features, tile.column, tile.width);
    const u32 marked = sum_tile<T, Step>(xs, ys, p, [&](Pair pair, T sum) {
        return !(Step::finish(sum, metric, p) > ceilings[pair.row()]);
    });
    Lists{keep, places, counts, capacity}.admit(marked, tile, first_place);
}

// ---- Screens on inner products. bounds.py has the proof, and the names. ----

// A row's stand-in is `step` times its codes.
struct alignas(16) Terms {
    float bias, residual, length, step;
};

// Writes the codes of rows, `width` to a row, and their terms. Float codes are just the points.
template <typename Code>
__global__ void __launch_bounds__(THREADS, 4)
    make_stand_ins(const void* rows, int type, i64 count, i64 features, bool normalise,
                   const double* centre, double unit, i64 width, Code* codes, float* terms) {
    constexpr bool COMPACT = is_same<Code, i8>;
    const i64 number = grid_thread() / TEAM;
    if (number >= count) return;
    const Point point(Row{rows, type, number, features}, normalise, centre, unit);
    double peak = 0, squares = 0, misses = 0;
    if (COMPACT) {
        point.visit(width, [&](i64, Four four) {
#pragma unroll
            for (int i = 0; i < 4; ++i) peak = Max{}(peak, fabs(four[i]));
        });
        peak = team_reduce(peak, Max{});
    }
    // With steps of at least FLOOR, scaling a product by two of them cannot underflow.
    const float step = COMPACT ? fmax(peak / 127, FLOOR) : 1;
    const double per_step = 1 / double(step);
    point.visit(width, [&](i64 feature, Four four) {
        Pack<Code, 4> coded;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            coded[i] = !COMPACT ? four[i] : peak < WILD ? rint(four[i] * per_step) : 0;
            const double stand_in = double(step) * coded[i];
            squares = fma(stand_in, stand_in, squares);
            misses = fma(four[i] - stand_in, four[i] - stand_in, misses);
        }
        store(codes + number * width + feature, coded);
    });
    squares = team_reduce(squares, Sum{});
    const double length = sqrt(squares), miss = sqrt(team_reduce(misses, Sum{}));
    const bool tame = length + miss < WILD;
    const double residual =
        tame ? miss + (length + miss) * FLOAT32_RESIDUAL + FLOOR : not_a_number<double>();
    const double bias = (squares * (1 - SLACK) - residual * residual * (1 + SLACK)) / 2;
    if (team_lane() == 0)
        reinterpret_cast<Terms*>(terms)[number] = {float(bias), float(residual), float(length),
                                                   step};
}

// A query's side of the test.
struct alignas(16) Line {
    float per_residual, per_length, ceiling, step;

    DEVICE bool keeps(Terms row, float product, int region) const {
        const float bias = region == HALF_SPACE ? 0 : row.bias;
        const float side = bias - product * step * row.step - per_residual * row.residual;
        return !(side - per_length * row.length > ceiling);
    }
};

// `coefficients` of bounds.py for a tile's queries. `table` is that of `QueryPoints`, then the steps.
DEVICE void draw_lines(Line* lines, const Place& tile, const double* table, i64 height, int region,
                       const double* limits, bool single) {
    if (threadIdx.x < tile.height) {
        const double* own = table + tile.row + threadIdx.x;
        const double length = own[2 * height], residual = own[3 * height], error = own[4 * height];
        const double level =
            own[0] * reach_of(limits[tile.row + threadIdx.x], single) + own[height];
        const double up = 1 + SLACK;
        const double radius = (region == ROOT_BALL ? sqrt(fabs(level)) : fabs(level)) + residual;
        const bool flat = region == HALF_SPACE;
        lines[threadIdx.x] = {
            float(flat ? up + residual : radius * up),
            float((flat ? error + residual : error) * up),
            float(flat ? level + fabs(level) * SLACK
                       : (radius * radius * up - length * length * (1 - SLACK)) / 2),
            float(own[5 * height]),
        };
    }
    __syncthreads();
}

// Four int8 products in one instruction. A "coordinate" is a word of four codes.
struct ByteProducts : Summed {
    static DEVICE int add(int sum, int x, int y, int p) { return __dp4a(x, y, sum); }
};

// On int8 codes, `words` times four to a row: a quarter of the bytes and of the instructions.
__global__ void __launch_bounds__(THREADS, 2)
    screen_codes(const int* queries, const int* rows, i64 words, const float* terms,
                 const double* table, int region, i64 height, i64 width, const double* limits,
                 bool single, int first_place, const bool* keep, int* places, int* counts,
                 int capacity) {
    __shared__ Line lines[TILE_ROWS];
    __shared__ Terms of_rows[TILE_COLUMNS];
    const Place tile(height, width);
    if (threadIdx.x < tile.width)
        of_rows[threadIdx.x] = reinterpret_cast<const Terms*>(terms)[tile.column + threadIdx.x];
    draw_lines(lines, tile, table, height, region, limits, single);
    const Rows<int> xs(queries, words, tile.row, tile.height),
        ys(rows, words, tile.column, tile.width);
    const u32 marked = sum_tile<int, ByteProducts>(xs, ys, 0, [&](Pair pair, int product) {
        return lines[pair.row()].keeps(of_rows[pair.column()], product, region);
    });
    Lists{keep, places, counts, capacity}.admit(marked, tile, first_place);
}

// On products that cuBLAS has left in memory, height x width of them.
__global__ void __launch_bounds__(THREADS)
    screen_products(const float* products, const float* terms, const double* table, int region,
                    i64 height, i64 width, const double* limits, bool single, int first_place,
                    const bool* keep, int* places, int* counts, int capacity) {
    __shared__ Line lines[TILE_ROWS];
    const Place tile(height, width);
    draw_lines(lines, tile, table, height, region, limits, single);
    const Terms* of_rows = reinterpret_cast<const Terms*>(terms) + tile.column;
    products += tile.row * width + tile.column;
    const u32 marked = mark_pairs(tile.height, tile.width, [&](Pair pair) {
        const float product = products[pair.row() * width + pair.column()];
        return lines[pair.row()].keeps(of_rows[pair.column()], product, region);
    });
    Lists{keep, places, counts, capacity}.admit(marked, tile, first_place);
}
