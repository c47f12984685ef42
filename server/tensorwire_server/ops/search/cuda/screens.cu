// Screens: each marks, for every query, the rows of a stage that it cannot prove to be too far.
// The test follows the sums at once, so no distance is written to memory. In a batch, each matrix
// has `height` queries and `count` rows of its own.

// On sm_120 a screen's sums spill from the 128 registers that two resident blocks leave a thread.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr bool SCREENS_FIT_TWICE = false;
#else
constexpr bool SCREENS_FIT_TWICE = true;
#endif

// A block's TILE_ROWS queries against one tile of a stage.
struct Block {
    i64 query, tile, row;
    int height, width;

    DEVICE Block(const Stage& stage, i64 queries) {
        const Place place(queries, stage.tiles * TILE_COLUMNS);
        query = place.matrix * queries + place.row, height = place.height;
        tile = place.column / TILE_COLUMNS;
        const i64 start = stage.start(tile);
        row = place.matrix * stage.count + start;
        width = min(stage.count - start, i64(TILE_COLUMNS));
    }

    // Stores what `mark_pairs` gave each thread. Few bits are set, so atomics gather them cheaply.
    DEVICE void store_marks(u32 marked, const Stage& stage, u32* marks) const {
        static_assert(TILE_ROWS * TILE_WORDS == THREADS, "a thread stores one word");
        __shared__ u32 words[THREADS];
        words[threadIdx.x] = 0;
        __syncwarp();  // A warp's words are those of its own queries.
        for (; marked; marked &= marked - 1) {
            const Pair pair = Pair::of_bit(__ffs(marked) - 1);
            atomicOr(&words[pair.row() * TILE_WORDS + pair.c], 1u << lane_index());
        }
        __syncwarp();
        const int own = threadIdx.x / TILE_WORDS, word = threadIdx.x % TILE_WORDS;
        if (own < height)
            marks[((query + own) * stage.tiles + tile) * TILE_WORDS + word] = words[threadIdx.x];
    }
};

// ---- Screens on differences, for p-norms and sqeuclidean ----

template <typename Step, typename T> DEVICE bool may_be_within(T sum, T p, T ceiling) {
    return !(Step::finish(sum, SQEUCLIDEAN, p) > ceiling);
}

template <typename T, typename Step>
__global__ void __launch_bounds__(THREADS, SCREENS_FIT_TWICE ? RESIDENT_BLOCKS<T, Step> : 1)
    screen_directly(const T* queries, const T* rows, i64 features, int metric, T p, double error,
                    i64 height, const double* limits, bool single, i64 count, i64 first_tile,
                    i64 tiles, i64 step, u32* marks) {
    __shared__ T ceilings[TILE_ROWS];
    const Stage stage{count, first_tile, tiles, step};
    const Block block(stage, height);
    if (threadIdx.x < block.height)
        ceilings[threadIdx.x] =
            ceiling_of<T>(limits[block.query + threadIdx.x], single, metric, error);
    __syncthreads();
    const Rows<T> xs(queries, features, block.query, block.height);
    const Rows<T> ys(rows, features, block.row, block.width);
    const u32 marked = sum_tile<T, Step>(xs, ys, p, [&](Pair pair, T sum) {
        return may_be_within<Step>(sum, p, ceilings[pair.row()]);
    });
    block.store_marks(marked, stage, marks);
}

// For up to N features, as in point clouds. A thread keeps its query in registers, and every row
// of the block's tile is one broadcast from shared memory. The grid is (tile, queries, matrix).
template <int N, typename Step>
__global__ void __launch_bounds__(TILE_COLUMNS)
    screen_points(const float* queries, const float* rows, i64 features, int metric, float p,
                  double error, i64 height, const double* limits, bool single, i64 count,
                  i64 first_tile, i64 tiles, i64 step, u32* marks) {
    __shared__ Pack<float, N> points[TILE_COLUMNS];
    const i64 row = Stage{count, first_tile, tiles, step}.start(blockIdx.x) + threadIdx.x;
    const float* own = rows + (blockIdx.z * count + min(row, count - 1)) * features;
    points[threadIdx.x] = load_up_to<float, N>(own, features);
    __syncthreads();
    const i64 number = i64(blockIdx.y) * TILE_COLUMNS + threadIdx.x;
    if (number >= height) return;
    const i64 query = blockIdx.z * height + number;
    const Pack<float, N> x = load_up_to<float, N>(queries + query * features, features);
    const float ceiling = point_ceiling<Step>(limits[query], single, metric, error);
    Pack<u32, TILE_WORDS> words;
#pragma unroll
    for (int i = 0; i < TILE_WORDS; ++i) words[i] = mark_points<Step>(x, points + 32 * i, ceiling);
    store(marks + (query * tiles + blockIdx.x) * TILE_WORDS, words);
}

// ---- The screen of bit_hamming, which is exact. Rows have `length` 32-bit words. ----

__global__ void __launch_bounds__(THREADS, SCREENS_FIT_TWICE ? 2 : 1)
    screen_bits(const u32* queries, const u32* rows, i64 length, i64 height, const double* limits,
                bool single, i64 count, i64 first_tile, i64 tiles, i64 step, u32* marks) {
    __shared__ float ceilings[TILE_ROWS];
    const Stage stage{count, first_tile, tiles, step};
    const Block block(stage, height);
    // Rounding keeps order, so a count within the reach is within it as float32 too.
    if (threadIdx.x < block.height)
        ceilings[threadIdx.x] = float(reach_of(limits[block.query + threadIdx.x], single));
    __syncthreads();
    const Rows<u32> xs(queries, length, block.query, block.height);
    const Rows<u32> ys(rows, length, block.row, block.width);
    const u32 marked = sum_tile<u32, DifferingBits>(xs, ys, 0, [&](Pair pair, u32 bits) {
        return !(float(bits) > ceilings[pair.row()]);
    });
    block.store_marks(marked, stage, marks);
}

// ---- Screens on inner products. bounds.py has the proof, and the names. ----

// A query's side of the test: `line` of bounds.py.
struct alignas(16) Line {
    float per_residual, per_length, ceiling, step;

    static DEVICE Line of(const Probe& probe, int region, double limit, bool single) {
        const double level = probe.gain * reach_of(limit, single) + probe.offset, up = 1 + SLACK;
        if (region == HALF_SPACE)
            return {float(up + probe.residual), float((probe.product_error + probe.residual) * up),
                    float(level + fabs(level) * SLACK), float(probe.step)};
        const double radius =
            (region == ROOT_BALL ? sqrt(fabs(level)) : fabs(level)) + probe.residual;
        return {float(radius * up), float(probe.product_error * up),
                float((radius * radius * up - probe.length * probe.length * (1 - SLACK)) / 2),
                float(probe.step)};
    }

    DEVICE bool keeps(Terms row, float product) const {
        const float side = row.bias - product * step * row.step - per_residual * row.residual;
        return !(side - per_length * row.length > ceiling);
    }
};

// The lines of `count` queries from `first` on, by the whole block.
DEVICE void draw_lines(Line* lines, i64 first, int count, const double* probes, int region,
                       const double* limits, bool single) {
    const i64 query = first + threadIdx.x;
    if (threadIdx.x < count)
        lines[threadIdx.x] =
            Line::of(reinterpret_cast<const Probe*>(probes)[query], region, limits[query], single);
    __syncthreads();
}

DEVICE Terms terms_of(const float* terms, i64 row, int region) {
    Terms found = reinterpret_cast<const Terms*>(terms)[row];
    if (region == HALF_SPACE) found.bias = 0;
    return found;
}

// On float32 stand-ins, `width` to a row.
__global__ void __launch_bounds__(THREADS)
    screen_products(const float* queries, const float* rows, i64 width, const float* terms,
                    const double* probes, int region, i64 height, const double* limits,
                    bool single, i64 count, i64 first_tile, i64 tiles, i64 step, u32* marks) {
    __shared__ Line lines[TILE_ROWS];
    __shared__ Terms of_rows[TILE_COLUMNS];
    const Stage stage{count, first_tile, tiles, step};
    const Block block(stage, height);
    if (threadIdx.x < block.width)
        of_rows[threadIdx.x] = terms_of(terms, block.row + threadIdx.x, region);
    draw_lines(lines, block.query, block.height, probes, region, limits, single);
    const Rows<float> xs(queries, width, block.query, block.height);
    const Rows<float> ys(rows, width, block.row, block.width);
    const u32 marked = sum_tile<float, Product>(xs, ys, 0, [&](Pair pair, float product) {
        return lines[pair.row()].keeps(of_rows[pair.column()], product);
    });
    block.store_marks(marked, stage, marks);
}

// On int8 codes, with the tensor cores, whose integer products are exact.
//
// A block owns QUERIES queries, and each of its warps takes 32 rows at a time, `turns` times. Codes
// go straight from memory into the registers that the tensor cores read: a product does not depend
// on the order of the features, so a lane's 16 bytes serve as whichever the instruction expects of
// it. With few queries this streams at memory speed. With many, their codes stay in the L1 cache,
// and neighbouring blocks find their common rows in the L2.
template <int QUERIES>
__global__ void __launch_bounds__(CODE_THREADS, CODE_BLOCKS)
    screen_codes(const i8* __restrict__ queries, const i8* __restrict__ rows, i64 width,
                 const float* terms, const double* probes, int region, i64 height,
                 const double* limits, bool single, i64 count, i64 first_tile, i64 tiles, i64 step,
                 u32* marks, int turns) {
    constexpr int WARPS = CODE_THREADS / WARP, EIGHTS = QUERIES / 8;
    __shared__ Line lines[QUERIES];
    __shared__ u32 words[WARPS][QUERIES];
    const u32 down = (height + QUERIES - 1) / QUERIES;
    const int first_query = blockIdx.x % down * QUERIES;
    const int present = min(height - first_query, i64(QUERIES)), lane = lane_index();
    for (int query = lane; query < QUERIES; query += WARP) words[warp_index()][query] = 0;
    draw_lines(lines, first_query, present, probes, region, limits, single);
    const int eight_rows = 8 * width;
    const auto fragment = [&](const i8* codes, int eight, int at) {
        return load<4>(reinterpret_cast<const int*>(codes + eight * eight_rows + at));
    };
    queries += i64(first_query) * width + 16 * lane;

    const int first_word = blockIdx.x / down * turns * WARPS, all_words = tiles * TILE_WORDS;
    const int end = min(first_word + turns * WARPS, all_words);
    for (u32 word = first_word + warp_index(); word < end; word += WARPS) {
        const i64 row = Stage{count, first_tile, tiles, step}.start(word / TILE_WORDS) +
                        word % TILE_WORDS * 32;
        if (row >= count) continue;
        const i8* codes = rows + row * width + 16 * lane;

        int sums[2][EIGHTS][4] = {};
#pragma unroll(QUERIES > 16 ? 1 : 2)
        for (int at = 0; at < eight_rows; at += 8 * CODE_DEPTH) {
            Pack<int> a[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) a[i] = fragment(codes, i, at);
#pragma unroll
            for (int n = 0; n < EIGHTS; ++n) {
                const Pack<int> b = fragment(queries, n, at);
#pragma unroll
                for (int i = 0; i < 4; i += 2)
#pragma unroll
                    for (int m = 0; m < 2; ++m) {
                        const Pack<int>&upper = a[2 * m], &lower = a[2 * m + 1];
                        multiply_bytes(sums[m][n], {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                                       {b[i], b[i + 1]});
                    }
            }
        }

        // A lane now has every eighth row from lane / 4 on, against two queries of every eight.
        Terms of_rows[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) of_rows[i] = terms_of(terms, row + 8 * i + lane / 4, region);
#pragma unroll
        for (int column = 0; column < 2 * EIGHTS; ++column) {
            const int query = column / 2 * 8 + lane % 4 * 2 + column % 2;
            if (query >= present) break;
            const Line line = lines[query];
            u32 marked = 0;
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (line.keeps(of_rows[i], sums[i / 2][column / 2][i % 2 * 2 + column % 2]))
                    marked |= 1u << 8 * i;
            if (marked) atomicOr(&words[warp_index()][query], marked << lane / 4);
        }
        __syncwarp();
        for (int query = lane; query < present; query += WARP) {
            marks[i64(first_query + query) * all_words + word] = words[warp_index()][query];
            words[warp_index()][query] = 0;
        }
        __syncwarp();
    }
}

// Clears the marks of the pairs that `screen_codes` would drop, where only a few are set: those
// that the heads have left. A thread to each word of marks, and the grid's y axis over the queries.
__global__ void __launch_bounds__(THREADS)
    refine_marks(const i8* __restrict__ queries, const i8* __restrict__ rows, i64 width,
                 const float* terms, const double* probes, int region, i64 height,
                 const double* limits, bool single, i64 count, i64 first_tile, i64 tiles, i64 step,
                 u32* marks) {
    const i64 word = grid_thread(), query = blockIdx.y;
    if (word >= tiles * TILE_WORDS) return;
    u32& marked = marks[query * tiles * TILE_WORDS + word];
    u32 left = marked, kept = 0;
    if (!left) return;
    const i64 first =
        Stage{count, first_tile, tiles, step}.start(word / TILE_WORDS) + word % TILE_WORDS * 32;
    const Line line =
        Line::of(reinterpret_cast<const Probe*>(probes)[query], region, limits[query], single);
    for (; left; left &= left - 1) {
        const int bit = __ffs(left) - 1;
        if (first + bit >= count) break;
        const i8* x = queries + code_at<i8>(query, 0, width);
        const i8* y = rows + code_at<i8>(first + bit, 0, width);
        int sum = 0;
        for (i64 at = 0; at < 8 * width; at += 8 * CODE_DEPTH) {
#pragma unroll
            for (int part = 0; part < CODE_DEPTH; part += 16) {
                const Pack<int> a = load<4>(reinterpret_cast<const int*>(x + at + part));
                const Pack<int> b = load<4>(reinterpret_cast<const int*>(y + at + part));
#pragma unroll
                for (int i = 0; i < 4; ++i) sum = dot_bytes(a[i], b[i], sum);
            }
        }
        if (line.keeps(terms_of(terms, first + bit, region), sum)) kept |= 1u << bit;
    }
    marked = kept;
}

// The marks of all `height` queries in one, a thread to each word.
__global__ void __launch_bounds__(THREADS)
    unite_marks(const u32* marks, i64 height, i64 words, u32* united) {
    const i64 word = grid_thread();
    if (word >= words) return;
    u32 any = 0;
    for (i64 query = 0; query < height; ++query) any |= marks[query * words + word];
    united[word] = any;
}
