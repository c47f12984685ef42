// Scores the rows that a screen has marked, and keeps each query's best, or lists all its matches.

// A block's best entries, in shared memory. Between two trims it takes BATCH offers.
struct Shortlist {
    Entry entries[BLOCK_K + BATCH];
    // Only an entry before this one can be among the best.
    Entry bar;
    int size;

    DEVICE void offer(Entry entry) {
        if (entry < bar) entries[atomicAdd(&size, 1)] = entry;
    }

    // Sorts and keeps the first k, once there are more than `tolerated`. By the whole block.
    DEVICE void trim(int k, int tolerated) {
        __syncthreads();
        const int count = size;
        __syncthreads();
        if (count <= tolerated) return;
        sort(entries, count);
        if (threadIdx.x == 0 && count >= k) size = k, bar = entries[k - 1];
        __syncthreads();
    }

    // Offers `entry_at(i)` for every i below `count`. By the whole block.
    template <typename EntryAt> DEVICE void offer_all(int count, int k, EntryAt entry_at) {
        for (int first = 0; first < count; first += BATCH) {
            for (int i = first + threadIdx.x; i < min(first + BATCH, count); i += THREADS)
                offer(entry_at(i));
            trim(k, BLOCK_K);
        }
    }
};

// Every distance that a search returns comes from here. The blocks of grid row y share the marks of
// query y: they queue the eligible rows, and a team scores each.
//
// The rows: row i is number `first_row + i`, or `numbers[i]`. In a batch, `height` queries have
// `count` rows of their own, of which `lengths` count. Without `marks` all the stage is scored, and
// with `picks` the stage goes over each query's `count` picks, which are rows or -1.
//
// The queries are float64, or for BIT_HAMMING of the rows' own type.
//
// The filters: `keep` has a bit for each row, and `groups` a value for each row number. Query y
// leaves out row number `first_own + y`, counted within its matrix, and if `mirrored` all after it.
//
// With LISTING, rows within the limit go to the `List` in `pool`, as matches of `first_query + y`,
// and if `mirrored` the other way round as well. With a k too, each query has a list of its own.
// Without it, each block puts its best k in the query's `capacity` entries of the pool, and the
// last to arrive merges them into the table and tightens the limit.
template <bool LISTING>
__global__ void __launch_bounds__(THREADS, 3)
    score_marked(const void* queries, i64 height, i64 features, int metric, double p, bool single,
                 const void* rows, int type, i64 first_row, const i64* numbers, const i64* lengths,
                 i64 count, i64 first_tile, i64 tiles, i64 step, const u32* marks, const i64* picks,
                 const u64* keep, const i64* groups, const i64* query_groups, i64 first_own,
                 bool mirrored, double* limits, u64* counters, i64 k, void* distances, i64* indices,
                 i64* pool, i64 capacity, u64* listed, i64 first_query) {
    __shared__ Shortlist best;
    __shared__ i64 queue[BATCH];
    __shared__ int queued, wasted;
    __shared__ i64 limit_key;
    const i64 query = blockIdx.y, matrix = blockIdx.y / u32(height);
    const Table table{distances, indices, k, single};
    const auto number_of = [&](i64 row) { return numbers ? numbers[row] : first_row + row; };
    counters += query * COUNTERS;
    if (threadIdx.x == 0) {
        Entry bar = Entry::of(limits[query], NO_ROW);
        const i64 kth = query * k + k - 1;
        if (k && Entry::of(table, kth) < bar) bar = Entry::of(table, kth);
        best.bar = bar, limit_key = bar.key, best.size = queued = wasted = 0;
    }
    __syncthreads();

    // A thread goes over every THREADSth word of 64 marks in its block's share.
    const int words = tiles * (TILE_COLUMNS / 64), share = (words + gridDim.x - 1) / gridDim.x;
    const int end = min(int(blockIdx.x + 1) * share, words);
    int word = blockIdx.x * share + threadIdx.x;
    u64 marked = 0;
    i64 start = 0;
    // Queues this thread's rows, and tells whether it had to stop at a full queue.
    const auto enqueue = [&] {
        for (;; marked &= marked - 1) {
            for (; !marked; word += THREADS) {
                if (word >= end) return false;
                marked = marks ? reinterpret_cast<const u64*>(marks)[query * words + word] : ~0ull;
                if (!marked) continue;
                start = Stage{count, first_tile, tiles, step}.start(word / (TILE_COLUMNS / 64)) +
                        word % (TILE_COLUMNS / 64) * 64;
                const i64 left = (lengths ? lengths[matrix] : count) - start;
                if (left < 64) marked &= left > 0 ? (1ull << left) - 1 : 0;
                if (keep && marked) marked &= keep[start / 64];
            }
            const i64 place = start + __ffsll(marked) - 1;
            const i64 row = picks ? picks[query * count + place] : place;
            const i64 own = first_own + query - matrix * height;
            if (row < 0 || number_of(row) == own || (mirrored && number_of(row) > own)) continue;
            if (groups && groups[number_of(row)] == query_groups[query]) continue;
            const int slot = atomicAdd(&queued, 1);
            if (slot >= BATCH) return true;
            queue[slot] = row;
        }
    };

    for (bool more = true; more;) {
        more = __syncthreads_or(enqueue());
        const int batch = min(queued, BATCH);
        __syncthreads();
        if (threadIdx.x == 0) queued = 0;
        for (int slot = threadIdx.x / TEAM; slot < batch; slot += THREADS / TEAM) {
            const Row row{rows, type, matrix * count + queue[slot], features};
            // The exact routine waits for each load in turn, so the whole row is sent for first.
            const i64 bytes = features * with_type(type, [](auto like) { return sizeof like; });
            for (i64 at = 128 * team_lane(); at < bytes; at += 128 * TEAM)
                prefetch(static_cast<const u8*>(rows) + row.number * bytes + at);
            const bool of_bits = metric == BIT_HAMMING;
            const Row own{queries, type, query, features};
            const Row wide{queries, TYPE_CODE<double>, query, features};
            const double exact =
                of_bits ? exact_bits(own, row) : exact_distance(wide, row, metric, p);
            if (team_lane() > 0) continue;
            const Entry entry = Entry::of(single ? float(exact) : exact, number_of(queue[slot]));
            if (entry.key > limit_key) atomicAdd(&wasted, 1);
            else if (!LISTING) best.offer(entry);
            else if (entry < best.bar) {
                const List list{pool + (k ? query * capacity * MATCH_VALUES : 0), capacity,
                                k ? &counters[POOLED] : listed};
                list.append({first_query + query, entry.key, entry.row});
                if (mirrored) list.append({entry.row, entry.key, first_query + query});
            }
        }
        best.trim(k, more || gridDim.x > 1 ? k : BLOCK_K);
    }
    if (threadIdx.x == 0 && wasted) atomicAdd(&counters[WASTED], u64(wasted));
    if (LISTING) return;

    if (gridDim.x > 1) {
        __shared__ int first;
        __shared__ bool last;
        // Volatile, so that no block reads another's entries from its own cache.
        volatile i64* const pooled = pool + 2 * query * capacity;
        if (threadIdx.x == 0) first = best.size ? atomicAdd(&counters[POOLED], u64(best.size)) : 0;
        __syncthreads();
        for (int i = threadIdx.x; i < best.size; i += THREADS) {
            pooled[2 * (first + i)] = best.entries[i].key;
            pooled[2 * (first + i) + 1] = best.entries[i].row;
        }
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) {
            last = atomicAdd(&counters[ARRIVED], 1ull) == gridDim.x - 1;
            __threadfence();
            if (last) first = atomicExch(&counters[POOLED], 0ull), counters[ARRIVED] = 0;
            // The entry that is the bar comes back from the pool, and must pass again.
            best.size = 0, best.bar.row += best.bar.row < NO_ROW;
        }
        __syncthreads();
        if (!last) return;
        best.offer_all(first, k, [&](int i) { return Entry{pooled[2 * i], pooled[2 * i + 1]}; });
    }

    const bool unchanged = best.size == 0;
    __syncthreads();
    if (unchanged) return;
    // The table's entries join whatever the bar, since it may be one of them.
    for (int i = threadIdx.x; i < k; i += THREADS)
        if (indices[query * k + i] != NO_ROW)
            best.entries[atomicAdd(&best.size, 1)] = Entry::of(table, query * k + i);
    best.trim(k, 0);
    for (int i = threadIdx.x; i < best.size; i += THREADS)
        table.set(query * k + i, best.entries[i].distance(), best.entries[i].row);
    if (threadIdx.x == 0 && best.size == k) limits[query] = best.entries[k - 1].distance();
}

// ---- Answers of unequal lengths. A thread to each of `size` places. ----

// Puts infinity and `rows` in the empty places, and raises `longest` to the longest answer.
__global__ void __launch_bounds__(THREADS)
    pad_table(i64 size, i64 k, bool single, void* distances, i64* indices, i64 rows, i64* longest) {
    const i64 at = grid_thread();
    const bool filled = at < size && indices[at] != NO_ROW;
    if (at < size && !filled)
        Table{distances, indices, k, single}.set(at, infinity<double>(), rows);
    const i64 length = block_reduce(filled ? at % k + 1 : 0, Max{});
    if (threadIdx.x == 0) atomicMax(longest, length);
}

// The first `width` places of each line.
__global__ void __launch_bounds__(THREADS)
    copy_fronts(i64 size, i64 k, bool single, void* distances, i64* indices, i64 width,
                void* cut_distances, i64* cut_indices) {
    const i64 at = grid_thread(), from = at / width * k + at % width;
    if (at >= size) return;
    const double distance = Table{distances, indices, k, single}.distance(from);
    Table{cut_distances, cut_indices, width, single}.set(at, distance, indices[from]);
}
