// Small kernels for the tests of the emulator. Where `fault` is set, each makes one mistake.

__global__ void __launch_bounds__(THREADS) copy(const float* x, float* out, i64 size, int shift) {
    if (grid_thread() < size) out[grid_thread() + shift] = x[grid_thread()];
}

// Each thread takes the value of the one `step` places on.
__global__ void pass_on(int* out, int step, bool fault) {
    __shared__ int values[THREADS];
    values[threadIdx.x] = threadIdx.x;
    if (!fault) __syncthreads();
    out[threadIdx.x] = values[min(max(int(threadIdx.x) + step, 0), THREADS - 1)];
}

__global__ void read_shared(float* out, int index) {
    __shared__ float values[2];
    if (blockIdx.x == 0) values[0] = 1;
    out[blockIdx.x] = values[index];
}

__global__ void leave_before_barrier() {
    if (threadIdx.x >= WARP) return;
    __syncthreads();
}

__global__ void take_two_barriers() {
    if (threadIdx.x % 2)
        __syncthreads();
    else
        __syncthreads();
}

__global__ void shuffle_in_a_branch() {
    if (threadIdx.x % 2) __shfl_xor_sync(ALL_LANES, 0, 2);
    __syncthreads();
}

__global__ void shuffle_outside_mask() { __shfl_sync(1, 0, 0); }

template <int HALF> __global__ void take_shared_memory() {
    __shared__ u8 half[HALF], other_half[2][HALF / 2];
    half[0] = other_half[0][0];
}

__global__ void load_wide(const float* x, float* out, int offset) {
    store(out, load<4>(x + offset));
}

// A thread of so large a block has 64 registers.
template <int SUMS> __global__ void __launch_bounds__(1024) spill(float* x, int rounds) {
    float sums[SUMS] = {};
    for (int round = 0; round < rounds; ++round)
#pragma unroll
        for (int i = 0; i < SUMS; ++i) sums[i] += x[round + i];
#pragma unroll
    for (int i = 0; i < SUMS; ++i) x[i] = sums[i];
}

// A row of `out` for each collective operation.
__global__ void collectives(const int* x, int* out, u32* total) {
    const int value = x[threadIdx.x];
    const int results[] = {
        block_sum(value),
        block_reduce(value, Max{}),
        warp_sum<8>(value),
        __shfl_up_sync(ALL_LANES, value, 3),
        __shfl_down_sync(ALL_LANES, value, 3, 16),
        __shfl_sync(ALL_LANES, value, 5),
        __popc(__ballot_sync(ALL_LANES, value % 2)),
        __syncthreads_count(value % 2),
    };
    for (int row = 0; row < 8; ++row) out[row * THREADS + threadIdx.x] = results[row];
    atomicAdd(total, value);
}

// One warp's product of 16 x 32 bytes by 8 x 32, transposed, added to `out`.
template <bool BY_SHUFFLES> __global__ void byte_product(const int* x, const int* y, int* out) {
    const int word = threadIdx.x / 4 * 8 + threadIdx.x % 4;
    const int a[] = {x[word], x[word + 64], x[word + 4], x[word + 68]}, b[] = {y[word], y[word + 4]};
    out += 2 * threadIdx.x;
    int sums[] = {out[0], out[1], out[64], out[65]};
    if (BY_SHUFFLES)
        multiply_bytes_by_shuffles(sums, a, b);
    else
        multiply_bytes(sums, a, b);
    for (int i = 0; i < 4; ++i) out[i / 2 * 64 + i % 2] = sums[i];
}

template <typename T> __global__ void widen(const T* x, double* out, i64 size) {
    const i64 at = 4 * grid_thread();
    if (at < size) store_up_to(out + at, size - at, load_up_to<double, 4>(x + at, size - at));
}

__global__ void size_of_type(int code, int* out) {
    *out = with_type(code, [](auto like) { return int(sizeof like); });
}
