// The k best values of each row. A warp owns a row, and keeps its best so far in order, in
// registers: entry `slot * WARP + lane`. Most values lose to the last entry, and cost one comparison.

DEVICE int bits_of(float value) { return __float_as_int(value); }
DEVICE i64 bits_of(double value) { return __double_as_longlong(value); }

// Keys are integers that are least for the best values. After every number comes NaN, and then an
// entry that is still empty.
template <typename Key> constexpr Key EMPTY = Key(~0ull >> (65 - 8 * sizeof(Key)));

template <typename T> DEVICE auto key_of(T value, bool largest) {
    using Key = decltype(bits_of(value));
    const Key bits = bits_of(value), magnitude = bits & EMPTY<Key>;
    if (magnitude > bits_of(infinity<T>())) return Key(EMPTY<Key> - 1);
    return (bits < 0) != largest ? Key(-magnitude) : magnitude;
}

// Inserts an entry after all that are no worse, so ties stay in the order of their columns.
template <typename Key, int DEPTH>
DEVICE void insert(Key (&keys)[DEPTH], int (&columns)[DEPTH], Key key, int column) {
    const int lane = lane_index(), before = (lane + WARP - 1) % WARP;
#pragma unroll
    for (int slot = DEPTH - 1; slot >= 0; --slot) {
        // The entry before lane 0's is the last lane's in the slot below.
        const int below = slot > 0 ? slot - 1 : 0;
        const bool wraps = lane == WARP - 1;
        const Key prior_key = __shfl_sync(ALL_LANES, wraps ? keys[below] : keys[slot], before);
        const int prior = __shfl_sync(ALL_LANES, wraps ? columns[below] : columns[slot], before);
        const bool shifts = prior_key > key && slot + lane > 0;
        if (keys[slot] > key) {
            keys[slot] = shifts ? prior_key : key;
            columns[slot] = shifts ? prior : column;
        }
    }
}

template <typename T, int DEPTH>
__global__ void __launch_bounds__(THREADS) select_best(
    const T* __restrict__ x, i64 rows, int count, int k, bool largest, T* __restrict__ values,
    i64* __restrict__ places) {
    using Key = decltype(bits_of(T()));
    const i64 row = grid_thread() / WARP;
    if (row >= rows) return;
    x += row * count;
    const int lane = lane_index();
    Key keys[DEPTH], limit = EMPTY<Key>;
    int columns[DEPTH];
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) keys[slot] = EMPTY<Key>, columns[slot] = 0;

    for (int start = 0; start < count; start += ROUNDS * WARP) {
        Key loaded[ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int column = start + round * WARP + lane;
            const Key key = key_of(x[min(column, count - 1)], largest);
            loaded[round] = column < count ? key : EMPTY<Key>;
        }
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            while (const u32 better = __ballot_sync(ALL_LANES, loaded[round] < limit)) {
                const int from = __ffs(better) - 1;
                const Key key = __shfl_sync(ALL_LANES, loaded[round], from);
                insert(keys, columns, key, start + round * WARP + from);
                if (lane == from) loaded[round] = EMPTY<Key>;
                Key last = keys[0];
#pragma unroll
                for (int slot = 1; slot < DEPTH; ++slot) last = k > slot * WARP ? keys[slot] : last;
                limit = __shfl_sync(ALL_LANES, last, (k - 1) % WARP);
            }
        }
    }
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
        const int entry = slot * WARP + lane;
        if (entry >= k) return;
        values[row * k + entry] = x[columns[slot]];
        places[row * k + entry] = columns[slot];
    }
}
