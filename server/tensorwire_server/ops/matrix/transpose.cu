// Any permutation of axes. A block moves one box at a time through shared memory: it reads in the
// input's order and writes in the output's, so both are coalesced.
//
// All boxes are alike. So a thread works out once where its ITEMS elements lie within one, and
// then only adds each box's corner.

// A row of the table, for each axis of the output.
struct Axis {
    i64 count, extent, side, source_stride, target_stride;
    // The strides of a box on its own, with its axes in the input's order and in the output's.
    i64 read_stride, write_stride;
};

// Spreads a column over all banks, for any power of two as the length of a row.
DEVICE int padded(int slot) { return slot + slot / WARP + slot / (WARP * WARP); }

struct Corner {
    i64 source = 0, target = 0;

    DEVICE Corner(const Axis* axes, int rank, u32 box) {
        for (int a = rank - 1; a >= 0; --a) {
            const u32 count = u32(axes[a].count);
            const i64 start = min(box % count * axes[a].side, axes[a].extent - axes[a].side);
            source += start * axes[a].source_stride, target += start * axes[a].target_stride;
            box /= count;
        }
    }
};

template <typename T>
__global__ void __launch_bounds__(THREADS) permute(
    const T* __restrict__ x, const i64* __restrict__ table, int rank, int volume, u32 boxes,
    T* out) {
    constexpr int SLOTS = ITEMS * THREADS;
    __shared__ T staged[SLOTS + SLOTS / WARP + SLOTS / (WARP * WARP)];
    const Axis* axes = reinterpret_cast<const Axis*>(table);

    i64 from[ITEMS] = {}, to[ITEMS] = {};
    int slot[ITEMS] = {};
    for (int a = 0; a < rank; ++a) {
        const Axis axis = axes[a];
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            // Items past the end of a box move its last element again.
            const u32 index = min(item * THREADS + int(threadIdx.x), volume - 1);
            const u32 read = index / u32(axis.read_stride) % u32(axis.side);
            const u32 written = index / u32(axis.write_stride) % u32(axis.side);
            from[item] += read * axis.source_stride;
            to[item] += written * axis.target_stride;
            slot[item] += written * u32(axis.read_stride);
        }
    }

    T values[ITEMS];
    const auto fetch = [&](u32 box) {
        const Corner corner(axes, rank, box);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) values[item] = (x + corner.source)[from[item]];
        return corner.target;
    };
    i64 next = fetch(blockIdx.x);
    for (u32 box = blockIdx.x; box < boxes; box += gridDim.x) {
        T* target = out + next;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
            staged[padded(item * THREADS + threadIdx.x)] = values[item];
        __syncthreads();
        if (box + gridDim.x < boxes) next = fetch(box + gridDim.x);  // In flight during the writes.
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) target[to[item]] = staged[padded(slot[item])];
        __syncthreads();
    }
}
