// What the screens and the scoring agree on: the order of the rows, the marks, and the limits.
//
// A screen leaves a bit for each pair of a query and a row, set unless the row is certainly too
// far. These *marks* lie query by query, in the stage's order. Unlike a list they cannot overflow,
// so the host has no need to look at them.

// Some tiles of TILE_COLUMNS rows each, out of `count` rows. Tiles are taken in a shuffled order,
// so that the first stages are a fair sample even of sorted rows, and give tight limits.
struct Stage {
    i64 count, first_tile, tiles, step;

    // The first row of the stage's `tile`th tile. `step` is prime to the number of tiles.
    DEVICE i64 start(i64 tile) const {
        const i64 all_tiles = (count + TILE_COLUMNS - 1) / TILE_COLUMNS;
        return (first_tile + tile) * step % all_tiles * TILE_COLUMNS;
    }
};

// The 32-bit words of marks that one query has for one tile.
constexpr int TILE_WORDS = TILE_COLUMNS / 32;

// A row's stand-in is `step` times its codes. bounds.py names the rest.
struct alignas(16) Terms {
    float bias, residual, length, step;
};

// A query's side of the bound: a column of `Probes.table` in bounds.py, and its codes' step.
struct Probe {
    double gain, offset, length, residual, product_error, step;
};

// Int8 codes lie as a warp loads them for the tensor cores: CODE_DEPTH bytes of each of eight rows,
// then the next CODE_DEPTH bytes of the same eight. Float codes are row-major.
template <typename Code> DEVICE i64 code_at(i64 row, i64 feature, i64 width) {
    if (!is_same<Code, i8>) return row * width + feature;
    return row / 8 * 8 * width + (feature / CODE_DEPTH * 8 + row % 8) * CODE_DEPTH +
           feature % CODE_DEPTH;
}

// The row of an empty place in a table of neighbours, whose distance is NaN.
constexpr i64 NO_ROW = 1ll << NO_ROW_BIT;

// The k nearest rows so far of each query, in order. These are the op's own outputs.
struct Table {
    void* distances;
    i64* indices;
    i64 k;
    bool single;

    DEVICE double distance(i64 at) const {
        return single ? static_cast<float*>(distances)[at] : static_cast<double*>(distances)[at];
    }

    DEVICE void set(i64 at, double distance, i64 row) const {
        if (single) static_cast<float*>(distances)[at] = distance;
        else static_cast<double*>(distances)[at] = distance;
        indices[at] = row;
    }
};

struct alignas(16) Entry {
    // The distance's bits, arranged to order as integers, with NaN last.
    i64 key;
    i64 row;

    static DEVICE i64 flipped(i64 bits) { return bits < 0 ? bits ^ 0x7fffffffffffffff : bits; }

    static DEVICE Entry of(double distance, i64 row) {
        const i64 bits = distance == 0 ? 0 : __double_as_longlong(distance);
        return {isnan(distance) ? 0x7ff8000000000000 : flipped(bits), row};
    }

    static DEVICE Entry of(const Table& table, i64 at) {
        return of(table.distance(at), table.indices[at]);
    }

    DEVICE double distance() const { return __longlong_as_double(flipped(key)); }

    DEVICE bool operator<(const Entry& other) const {
        return key < other.key || (key == other.key && row < other.row);
    }
};

// An entry with its query.
struct Match {
    i64 query, key, row;

    DEVICE Entry entry() const { return {key, row}; }

    DEVICE bool operator<(const Match& other) const {
        return query < other.query || (query == other.query && entry() < other.entry());
    }
};

constexpr int MATCH_VALUES = sizeof(Match) / sizeof(i64);
DEVICE Match* as_matches(i64* values) { return reinterpret_cast<Match*>(values); }
DEVICE const Match* as_matches(const i64* values) { return reinterpret_cast<const Match*>(values); }

// Matches in any order. The count goes on past the capacity, and so tells how much is needed.
struct List {
    i64 *matches, capacity;
    u64* count;

    DEVICE void append(Match match) const {
        const i64 at = atomicAdd(count, 1ull);
        if (at < capacity) as_matches(matches)[at] = match;
    }
};

// A query's counters: entries in its part of the pool, blocks that have put theirs there, rows that
// were scored only to prove too far, and stages whose entries did not fit in the pool.
enum Counter { POOLED, ARRIVED, WASTED, OVERFLOWS };

// A bitonic sort by the whole block. In this form every exchange puts the lesser entry first, so
// any count works: the missing entries would never move.
template <typename T> DEVICE void sort(T* entries, int count) {
    for (int half = 1; half < count; half *= 2) {
        for (int gap = half; gap > 0; gap /= 2) {
            for (int pair = threadIdx.x;; pair += THREADS) {
                const int low = 2 * pair - (pair & (gap - 1));
                const int high = gap == half ? low ^ (2 * half - 1) : low + gap;
                if (low >= count) break;
                if (high >= count) continue;
                const T first = entries[low], second = entries[high];
                if (second < first) entries[low] = second, entries[high] = first;
            }
            __syncthreads();
        }
    }
}

// No less than any float64 distance that rounds to `limit` or below, in float32 if `single`.
DEVICE double reach_of(double limit, bool single) {
    // Whatever lies below the least float32 rounds to minus infinity.
    limit = Max{}(limit, single ? -0x1.fffffep127 : limit);
    return limit + fabs(limit) * (single ? 0x1p-23 : 0x1p-52) + (single ? 0x1p-126 : 0x1p-1022);
}

// A distance d that is not in doubt has d (1 - error) at or below the exact routine's: see
// `direct_error`. Underflow only lowers d, and d overflows only if the ceiling does too, or is
// passed. Euclidean distances are compared as squares, which saves a root for each pair.
template <typename T> DEVICE T ceiling_of(double limit, bool single, int metric, double error) {
    const double ceiling = error < 1 ? reach_of(limit, single) / (1 - error) : infinity<double>();
    return T(metric == EUCLIDEAN ? ceiling * ceiling : ceiling);
}

// A query's value in float32, or NaN where that would change it, so that no screen drops a row.
DEVICE float narrowed_exactly(double value) {
    const bool same = float(value) == value && (value == 0 || fabs(value) >= 0x1p-126);
    return same ? float(value) : not_a_number<float>();
}

// ---- Points: rows of up to N features, padded with zeros ----

// Their sums are compared as they are. Squares this small are in doubt, as in `in_range`.
template <typename Step>
DEVICE float point_ceiling(double limit, bool single, int metric, double error) {
    const float ceiling = ceiling_of<float>(limit, single, metric, error);
    return is_same<Step, Square> ? Max{}(ceiling, 0x1p-80f) : ceiling;
}

template <typename Step, int N>
DEVICE bool may_be_near(const Pack<float, N>& query, const Pack<float, N> point, float ceiling) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum = Step::add(sum, query[i], point[i], 0.0f);
    return !(sum > ceiling);
}

// One query's marks for 32 points.
template <typename Step, int N>
DEVICE u32 mark_points(const Pack<float, N>& query, const Pack<float, N>* points, float ceiling) {
    u32 marked = 0;
#pragma unroll
    for (int column = 0; column < 32; ++column)
        if (may_be_near<Step>(query, points[column], ceiling)) marked |= 1u << column;
    return marked;
}
