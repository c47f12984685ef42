// Lists of matches: the selection of the k best where k is large, and the sort of an answer.

// ---- Selection ----

// An entry as an unsigned number of 16 bytes, which orders as the entry does.
struct Digits {
    u64 high, low;

    static DEVICE Digits of(Entry entry) { return {u64(entry.key) ^ 1ull << 63, u64(entry.row)}; }
    static DEVICE int shift(int place) { return 56 - place % 8 * 8; }
    DEVICE int at(int place) const { return (place < 8 ? high : low) >> shift(place) & 255; }

    DEVICE void fill(int place, u64 digit) {
        const u64 shifted = digit << shift(place);
        high |= place < 8 ? shifted : 0, low |= place < 8 ? 0 : shifted;
    }

    DEVICE Digits operator&(Digits mask) const { return {high & mask.high, low & mask.low}; }
    DEVICE bool operator==(Digits other) const { return high == other.high && low == other.low; }
    DEVICE bool operator<(Digits other) const {
        return high < other.high || (high == other.high && low < other.low);
    }
};

// A block to each query chooses k matches, in no order: the best of its `earlier` k, and of those
// that a stage has put in its part of the pool. Without `earlier`, those are k empty places.
//
// It finds the kth digit by digit, from a histogram of the matches that agree with it so far. No
// two matches are equal, so in the end only the kth agrees. That becomes the query's limit, and
// the last entry of its table, where `score_marked` looks for it.
__global__ void __launch_bounds__(SELECTING_THREADS)
    select_k(const i64* pool, i64 capacity, const i64* earlier, i64* chosen, u64* counters,
             double* limits, i64 k, bool single, void* distances, i64* indices) {
    __shared__ u32 histogram[256], taken;
    const i64 query = blockIdx.x;
    counters += query * COUNTERS;
    const i64 listed = counters[POOLED], size = k + min(listed, capacity);
    const auto entry_at = [&](i64 i) {
        if (i >= k) return as_matches(pool)[query * capacity + i - k].entry();
        if (earlier) return as_matches(earlier)[query * k + i].entry();
        return Entry::of(not_a_number<double>(), NO_ROW + i);
    };
    const auto visit = [&](auto use) {
#pragma unroll 4
        for (i64 i = threadIdx.x; i < size; i += SELECTING_THREADS) use(entry_at(i));
    };

    // Most digits are the same in all, such as the last three of a float32 distance.
    const Digits first = Digits::of(entry_at(0));
    Digits differing{};
    visit([&](Entry entry) {
        const Digits digits = Digits::of(entry);
        differing.high |= digits.high ^ first.high, differing.low |= digits.low ^ first.low;
    });
    const auto either = [](u64 a, u64 b) { return a | b; };
    differing = {block_reduce(differing.high, either), block_reduce(differing.low, either)};
    if (threadIdx.x == 0) taken = 0, counters[POOLED] = 0, counters[OVERFLOWS] += listed > capacity;

    // The digits of the kth that are `known`, how many matches have them, and its rank among those.
    Digits kth{}, known{};
    for (i64 place = 0, agreeing = size, rank = k - 1; place < 16 && agreeing > 1; ++place) {
        if (!differing.at(place)) continue;
        __syncthreads();
        if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
        __syncthreads();
        visit([&](Entry entry) {
            const Digits digits = Digits::of(entry);
            if ((digits & known) == kth) atomicAdd(&histogram[digits.at(place)], 1u);
        });
        __syncthreads();
        int digit = 0;
        while (histogram[digit] <= rank) rank -= histogram[digit++];
        agreeing = histogram[digit];
        kth.fill(place, digit), known.fill(place, 255);
    }
    __syncthreads();

    visit([&](Entry entry) {
        const Digits digits = Digits::of(entry) & known;
        if (kth < digits) return;
        as_matches(chosen)[query * k + atomicAdd(&taken, 1u)] = {query, entry.key, entry.row};
        if (digits < kth || entry.row >= NO_ROW) return;
        Table{distances, indices, k, single}.set(query * k + k - 1, entry.distance(), entry.row);
        limits[query] = entry.distance();
    });
}

// ---- A merge sort. The grid's y axis goes over lists of `size` distinct matches each. ----

// How many of some sorted matches come before `match`.
DEVICE i64 count_before(const Match* sorted, i64 size, Match match) {
    i64 low = 0, high = size;
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (sorted[middle] < match) low = middle + 1;
        else high = middle;
    }
    return low;
}

// A block sorts each run of FIRST_RUN matches where it is.
__global__ void __launch_bounds__(THREADS) sort_runs(i64* lists, i64 size) {
    __shared__ Match run[FIRST_RUN];
    const i64 start = i64(blockIdx.x) * FIRST_RUN;
    const int count = min(size - start, i64(FIRST_RUN));
    Match* const own = as_matches(lists) + blockIdx.y * size + start;
    for (int i = threadIdx.x; i < count; i += THREADS) run[i] = own[i];
    __syncthreads();
    sort(run, count);
    for (int i = threadIdx.x; i < count; i += THREADS) own[i] = run[i];
}

// Makes one of every MERGED_RUNS sorted runs. A thread to each match counts those before it.
__global__ void __launch_bounds__(THREADS)
    merge_runs(const i64* lists, i64 size, i64 run, i64* merged) {
    const i64 at = grid_thread();
    if (at >= size) return;
    const Match* const list = as_matches(lists) + blockIdx.y * size;
    const Match own = list[at];
    const i64 own_start = at - at % run, first = at - at % (MERGED_RUNS * run);
    i64 place = first + at - own_start;
    for (i64 start = first; start < min(first + MERGED_RUNS * run, size); start += run)
        if (start != own_start) place += count_before(list + start, min(run, size - start), own);
    as_matches(merged)[blockIdx.y * size + place] = own;
}

// ---- From tables to lists, and back ----

// Adds a table's entries to a list, a thread to each of its `size` places.
__global__ void __launch_bounds__(THREADS)
    list_table(i64 size, i64 k, bool single, void* distances, i64* indices, i64* matches,
               i64 capacity, u64* listed, i64 first_query) {
    const i64 at = grid_thread();
    if (at >= size || indices[at] == NO_ROW) return;
    const Entry entry = Entry::of(Table{distances, indices, k, single}, at);
    List{matches, capacity, listed}.append({first_query + at / k, entry.key, entry.row});
}

// Sorted matches as the op's outputs. A thread to each match, and to each of any `offsets`.
__global__ void __launch_bounds__(THREADS)
    write_matches(const i64* sorted, i64 size, i64 queries, bool single, void* distances,
                  i64* indices, i64* offsets) {
    const i64 at = grid_thread();
    if (offsets && at <= queries)
        offsets[at] = count_before(as_matches(sorted), size, {at, i64(1ull << 63), 0});
    if (at >= size) return;
    const Entry entry = as_matches(sorted)[at].entry();
    Table{distances, indices, 1, single}.set(at, entry.distance(), min(entry.row, NO_ROW));
}
