// Cross products of arrays shaped (outer, 3, inner).
//
// Without `grad`, first = x × y. With it, first = y × grad and second = grad × x, in one pass.

// Signed integers come as unsigned ones, which wrap.
DEVICE u32 rounded_product(u32 a, u32 b) { return a * b; }
DEVICE u64 rounded_product(u64 a, u64 b) { return a * b; }

// Component c. No product is fused into the difference, so a × a is exactly 0. Products may overflow
// where their difference does not, and are then made again from scaled factors.
template <typename T> DEVICE T component(int c, const T (&a)[3], const T (&b)[3]) {
    const int j = (c + 1) % 3, k = (c + 2) % 3;
    const auto difference = [&](T scale) {
        return rounded_product(a[j] * scale, b[k] * scale) -
               rounded_product(a[k] * scale, b[j] * scale);
    };
    const T plain = difference(1);
    if constexpr (is_same<T, float> || is_same<T, double>) {
        constexpr T SCALE = sizeof(T) == 4 ? 0x1p-64 : 0x1p-512, BACK = 1 / SCALE;
        if (!isfinite(plain) && isfinite(difference(SCALE))) return difference(SCALE) * BACK * BACK;
    }
    return plain;
}

// Replaces the vector in `x` by the first result, and with gradients that in `y` by the second.
// Components are `step` apart.
template <typename T> DEVICE void in_place(T* x, T* y, const T* grad, bool gradients, int step) {
    const T a[3] = {x[0], x[step], x[2 * step]}, b[3] = {y[0], y[step], y[2 * step]};
    if (!gradients) {
#pragma unroll
        for (int c = 0; c < 3; ++c) x[c * step] = component(c, a, b);
        return;
    }
    const T g[3] = {grad[0], grad[step], grad[2 * step]};
#pragma unroll
    for (int c = 0; c < 3; ++c) x[c * step] = component(c, b, g), y[c * step] = component(c, g, a);
}

// For a long inner axis. A thread owns a pack of neighbouring vectors, one load for each component.
template <typename T>
__global__ void __launch_bounds__(THREADS) cross_planes(
    const T* __restrict__ x, const T* __restrict__ y, const T* __restrict__ grad, i64 outer,
    i64 inner, T* first, T* second) {
    constexpr int N = PACK<T>;
    const i64 packs = (inner + N - 1) / N, index = grid_thread() / packs;
    if (index >= outer) return;
    const i64 column = (grid_thread() - index * packs) * N, left = inner - column;
    const i64 start = index * 3 * inner + column;

    T xs[3 * N], ys[3 * N], grads[3 * N] = {};
    const auto read = [&](const T* source, T* values) {
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            const Pack<T> pack = load_up_to<T, N>(source + start + c * inner, left);
#pragma unroll
            for (int i = 0; i < N; ++i) values[c * N + i] = pack[i];
        }
    };
    const auto write = [&](const T* values, T* target) {
#pragma unroll
        for (int c = 0; c < 3; ++c) {
            Pack<T> pack;
#pragma unroll
            for (int i = 0; i < N; ++i) pack[i] = values[c * N + i];
            store_up_to(target + start + c * inner, left, pack);
        }
    };
    read(x, xs), read(y, ys);
    if (grad) read(grad, grads);
#pragma unroll
    for (int i = 0; i < N; ++i) in_place(xs + i, ys + i, grads + i, grad != nullptr, N);
    write(xs, first);
    if (grad) write(ys, second);
}

// For a short inner axis, such as 1. A block owns `per_block` outer indices, at most three packs for
// each thread. They pass through shared memory, so that every access is coalesced.
template <typename T>
__global__ void __launch_bounds__(THREADS) cross_interleaved(
    const T* __restrict__ x, const T* __restrict__ y, const T* __restrict__ grad, i64 outer,
    int inner, int per_block, T* first, T* second) {
    constexpr int N = PACK<T>;
    __shared__ Pack<T> xs[3 * THREADS], ys[3 * THREADS], grads[3 * THREADS];
    const i64 first_outer = i64(blockIdx.x) * per_block, start = first_outer * 3 * inner;
    const int vectors = int(min(i64(per_block), outer - first_outer)) * inner, size = 3 * vectors;

#pragma unroll
    for (int round = 0; round < 3; ++round) {
        const int pack = round * THREADS + threadIdx.x, at = min(pack * N, size);
        xs[pack] = load_up_to<T, N>(x + start + at, size - at);
        ys[pack] = load_up_to<T, N>(y + start + at, size - at);
        if (grad) grads[pack] = load_up_to<T, N>(grad + start + at, size - at);
    }
    __syncthreads();
    for (int vector = threadIdx.x; vector < vectors; vector += THREADS) {
        const int at = vector + vector / inner * 2 * inner;
        const auto place = [at](Pack<T>* packs) { return reinterpret_cast<T*>(packs) + at; };
        in_place(place(xs), place(ys), place(grads), grad != nullptr, inner);
    }
    __syncthreads();
    for (int pack = threadIdx.x; pack * N < size; pack += THREADS) {
        store_up_to(first + start + pack * N, size - pack * N, xs[pack]);
        if (grad) store_up_to(second + start + pack * N, size - pack * N, ys[pack]);
    }
}
