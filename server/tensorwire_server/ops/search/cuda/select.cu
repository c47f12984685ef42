// Scores the candidates that a screen has listed, and keeps each query's best.

// A team to each candidate of query blockIdx.y. Every returned distance comes from here.
__global__ void __launch_bounds__(THREADS, 2)
    score(const double* queries, const void* rows, int type, i64 features, int metric, double p,
          bool single, const int* places, const int* counts, int capacity, double* scores) {
    const i64 query = blockIdx.y;
    const Row a{queries, TYPE_CODE<double>, query, features};
    for (i64 slot = grid_thread() / TEAM; slot < counts[query]; slot += grid_threads() / TEAM) {
        const i64 at = query * capacity + slot;
        const double distance = exact_distance(a, Row{rows, type, places[at], features}, metric, p);
        if (team_lane() == 0) scores[at] = single ? float(distance) : distance;
    }
}

struct alignas(16) Entry {
    // The distance's bits, arranged to order as integers, with NaN last.
    i64 key;
    i64 row;

    static DEVICE i64 flipped(i64 bits) { return bits < 0 ? bits ^ 0x7fffffffffffffff : bits; }

    static DEVICE Entry of(double distance, i64 row) {
        const i64 bits = distance == 0 ? 0 : __double_as_longlong(distance);
        return {isnan(distance) ? 0x7ff8000000000000 : flipped(bits), row};
    }

    DEVICE double distance() const { return __longlong_as_double(flipped(key)); }

    DEVICE bool operator<(const Entry& other) const {
        return key < other.key || (key == other.key && row < other.row);
    }
};

// A bitonic sort by the whole block. In this form every exchange puts the lesser entry first, so
// any count works: the missing entries would never move.
DEVICE void sort(Entry* entries, i64 count) {
    for (i64 half = 1; half < count; half *= 2) {
        for (i64 gap = half; gap > 0; gap /= 2) {
            for (i64 pair = threadIdx.x;; pair += blockDim.x) {
                const i64 low = 2 * pair - (pair & (gap - 1));
                const i64 high = gap == half ? low ^ (2 * half - 1) : low + gap;
                if (low >= count) break;
                if (high >= count) continue;
                const Entry first = entries[low], second = entries[high];
                if (second < first) entries[low] = second, entries[high] = first;
            }
            __syncthreads();
        }
    }
}

// A block to each query. Its shortlist has `room` entries, at least k more than the block has
// threads, of which the first `held` are its best so far, in order. Candidates that beat the kth
// join them, and whenever room runs out a sort makes more. Also sets the query's limit, and empties
// its list of candidates.
__global__ void __launch_bounds__(MOST_SELECTING_THREADS)
    select_best(const int* places, const double* scores, int* counts, int capacity, i64 first_row,
                const i64* skip, const i64* groups, const i64* query_groups, i64 k, i64 room,
                i64* shortlists, i64* held, double* limits) {
    __shared__ Entry nearby[SHARED_ENTRIES];
    __shared__ u64 filled;
    const i64 query = blockIdx.x;
    const int count = counts[query];
    if (count == 0) return;
    Entry* const saved = reinterpret_cast<Entry*>(shortlists) + query * room;
    Entry* const entries = room <= SHARED_ENTRIES ? nearby : saved;
    i64 sorted = held[query], size = sorted;
    if (threadIdx.x == 0) filled = size;
    if (entries != saved)
        for (i64 i = threadIdx.x; i < size; i += blockDim.x) entries[i] = saved[i];
    __syncthreads();

    for (int first = 0; first < count; first += blockDim.x) {
        bool joins = first + threadIdx.x < count;
        if (joins) {
            const i64 at = query * capacity + first + threadIdx.x;
            const Entry entry = Entry::of(scores[at], first_row + places[at]);
            const bool barred = (skip && entry.row == skip[query]) ||
                                (groups && groups[entry.row] == query_groups[query]);
            joins = !barred && (sorted < k || entry < entries[k - 1]);
            if (joins) entries[atomicAdd(&filled, 1ull)] = entry;
        }
        size += __syncthreads_count(joins);
        if (size > sorted && (size + blockDim.x > room || first + blockDim.x >= count)) {
            sort(entries, size);
            sorted = size = min(size, k);
            if (threadIdx.x == 0) filled = size;
            __syncthreads();
        }
    }

    if (entries != saved)
        for (i64 i = threadIdx.x; i < size; i += blockDim.x) saved[i] = entries[i];
    if (threadIdx.x == 0) {
        held[query] = size, counts[query] = 0;
        if (size == k) limits[query] = entries[k - 1].distance();
    }
}

// The shortlists as the op's outputs, a thread to each place.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    write_neighbors(const i64* shortlists, const i64* held, i64 no_row, i64 room, i64 k, i64 size,
                    T* distances, i64* indices) {
    const i64 at = grid_thread();
    if (at >= size) return;
    const Entry* const own = reinterpret_cast<const Entry*>(shortlists) + at / k * room;
    const Entry entry = at % k < held[at / k] ? own[at % k] : Entry{0x7ff8000000000000, no_row};
    distances[at] = entry.distance(), indices[at] = entry.row;
}
