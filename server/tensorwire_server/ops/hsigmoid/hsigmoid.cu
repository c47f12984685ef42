// The hierarchical sigmoid. In both kernels a warp owns a sample: it reads the rows of 32 nodes
// together, and then each lane works out the logistic functions of one of them.

template <typename T> DEVICE T decay(T z) { return exp(-fabs(z)); }
template <typename T> DEVICE T softplus(T z, T decayed) { return (z > 0 ? z : 0) + log1p(decayed); }

// The loss. With `slopes` also the gradient of each logit, and dx while the rows are in the cache.
template <typename T>
__global__ void __launch_bounds__(THREADS)
follow_paths(const i64* nodes, const u8* bits, i64 samples, i64 width, const T* weight,
             i64 features, const T* bias, const T* x, T clip, T padding, T* loss, const T* grad,
             T* slopes, T* dx) {
    const i64 sample = grid_warp(), path = sample * width;
    if (sample >= samples) return;
    T total = 0;
    for (i64 first = 0; first < width; first += WARP) {
        const i64 j = first + lane_index();
        const i64 node = j < width ? nodes[path + j] : -1;
        T u = dot_of_lane(node, weight, x + sample * features, features);
        if (node < 0) {
            total += j < width ? padding : 0;
            continue;
        }
        if (bias) u += bias[node];
        const T sign = bits[path + j] ? -1 : 1;
        const T z = sign * (u > clip ? clip : u < -clip ? -clip : u), decayed = decay(z);
        total += softplus(z, decayed);
        const T sigmoid = (z >= 0 ? 1 : decayed) / (1 + decayed);
        if (slopes) slopes[path + j] = sign * sigmoid * (grad ? grad[sample] : 1);
    }
    total = warp_sum(total);
    if (lane_index() == 0) loss[sample] = total;
    if (!slopes) return;
    __syncwarp();  // Each lane reads the slopes of all.
    sum_along(nodes + path, slopes + path, width, weight, features, dx + sample * features, false);
}

// ---- The likeliest classes. topk.py describes the walk, and tree.py its vertices. ----

constexpr i64 NO_CLASS = 0x7fffffffffffffff;
constexpr i64 ABSENT = -NO_CLASS - 1;

DEVICE bool ranks_below(double score, double other) { return other == other && !(score >= other); }

struct Class {
    double score;
    i64 label;
    DEVICE bool loses_to(const Class& other) const {
        return ranks_below(score, other.score) ||
               (label > other.label && !ranks_below(other.score, score));
    }
};

// The best k classes so far, with the worst of them first.
struct Heap {
    double* scores;
    i64* labels;
    i64 k;

    DEVICE Class operator[](i64 at) const { return {scores[at], labels[at]}; }

    DEVICE void put(i64 at, Class entry) const {
        scores[at] = entry.score;
        labels[at] = entry.label;
    }

    DEVICE void offer(Class entry) const {
        const Heap& heap = *this;
        if (entry.loses_to(heap[0])) return;
        i64 hole = 0;
        for (i64 worse = 1; worse < k; hole = worse, worse = 2 * hole + 1) {
            if (worse + 1 < k && heap[worse + 1].loses_to(heap[worse])) ++worse;
            if (entry.loses_to(heap[worse])) break;
            put(hole, heap[worse]);
        }
        put(hole, entry);
    }
};

// Takes each walk on by `rounds` batches. Lane n expands the nth node from the top of the stack.
template <typename W>
__global__ void __launch_bounds__(THREADS, 1)
advance(i64 node_count, const i64* children, const W* weight, const double* bias, const double* x,
        i64 samples, i64 features, bool single, i64 rounds, i64 capacity, i64 k, i64* heights,
        i64* nodes, double* scores, double* best, i64* labels) {
    const i64 sample = grid_warp();
    if (sample >= samples) return;
    nodes += sample * capacity, scores += sample * capacity;
    const Heap heap{best + sample * k, labels + sample * k, k};
    const auto rounded = [=](double score) { return single ? double(float(score)) : score; };
    const u32 later_lanes = ALL_LANES << lane_index() << 1;

    i64 height = heights[sample];
    for (; height > 0 && rounds > 0; --rounds) {
        // Until k classes are known nothing can be skipped, so it heads straight for them.
        const Class worst = heap[0];
        const i64 taken = worst.label == NO_CLASS ? 1 : height < WARP ? height : WARP;
        const i64 mine = height - 1 - lane_index();
        height -= taken;
        const double score = mine >= height ? scores[mine] : 0;
        const bool hopeful = mine >= height && !ranks_below(rounded(score), worst.score);
        const i64 node = hopeful ? nodes[mine] : -1;
        double u = dot_of_lane(node, weight, x + sample * features, features);
        if (bias && node >= 0) u += bias[node];

        // The less likely child first, so that the likelier one lands above it.
        Class child[2];
        bool waits[2];
        i64 place = height;
        const double decayed = decay(u);
#pragma unroll
        for (int likelier = 0; likelier < 2; ++likelier) {
            const int bit = likelier == (u > 0);
            auto& [reached, vertex] = child[likelier];
            reached = score - softplus(bit ? -u : u, decayed);
            if (node < 0 || ranks_below(rounded(reached), worst.score)) vertex = ABSENT;
            else vertex = children ? children[2 * node + bit] : node - node_count + node + 1 + bit;
            waits[likelier] = vertex < 0 && vertex != ABSENT;
            const u32 waiting = __ballot_sync(ALL_LANES, waits[likelier]);
            place += __popc(waiting & later_lanes);
            height += __popc(waiting);
        }
        __syncwarp();  // All have read the stack and the heap.
#pragma unroll
        for (int likelier = 0; likelier < 2; ++likelier) {
            const auto [reached, vertex] = child[likelier];
            if (waits[likelier]) nodes[place] = vertex + node_count, scores[place++] = reached;
            // Lanes that reached a class take turns at the heap.
            for (u32 turn = __ballot_sync(ALL_LANES, vertex >= 0); turn; turn &= turn - 1) {
                if (lane_index() == __ffs(turn) - 1) heap.offer({rounded(reached), vertex});
                __syncwarp();
            }
        }
        __syncwarp();
    }
    if (lane_index() == 0) heights[sample] = height;
}
