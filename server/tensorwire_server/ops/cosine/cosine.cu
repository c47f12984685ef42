// Cosines of paired rows, and their gradients.
//
// A row belongs to `lanes` neighbouring threads, a power of two up to the whole block. They walk it
// in spans, in which each thread owns PACKS 16-byte packs, `lanes` packs apart.

template <typename T> struct Range;
// A sum above SMALL has lost nothing that shows to products that underflowed, and below LARGE a
// product of two norms is in range. Scales stay within 2^±MAX_SHIFT, to be normal numbers.
// GRAD_REACH is explained in on_numpy.py.
template <> struct Range<float> {
    static constexpr float SMALL = 0x1p-60f, LARGE = 0x1p60f, GRAD_REACH = 0x1p48f;
    static constexpr int MAX_SHIFT = 126;
};
template <> struct Range<double> {
    static constexpr double SMALL = 0x1p-500, LARGE = 0x1p500, GRAD_REACH = 0x1p360;
    static constexpr int MAX_SHIFT = 1000;
};

// One thread's share of a row.
template <typename T> struct Share {
    i64 width;
    int lanes;

    DEVICE int lane() const { return threadIdx.x & (lanes - 1); }
    DEVICE int rows_per_block() const { return THREADS / lanes; }
    DEVICE int row_in_block() const { return threadIdx.x / lanes; }
    DEVICE int span() const { return lanes * PACKS * PACK<T>; }
    DEVICE i64 column(i64 start, int pack) const { return start + (pack * lanes + lane()) * PACK<T>; }

    DEVICE Pack<T> read(const T* row, i64 at) const {
        return load_up_to<T, PACK<T>>(row + min(at, width), width - at);
    }

    DEVICE void write(T* row, i64 at, const Pack<T>& values) const {
        store_up_to(row + min(at, width), width - at, values);
    }

    // Over the threads of a row, in a fixed order. The whole block must call it.
    template <typename Combine> DEVICE T reduce(T value, Combine combine) const {
        for (int distance = min(lanes, WARP) / 2; distance > 0; distance /= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        if (lanes <= WARP) return value;
        __shared__ T of_warp[THREADS / WARP];
        __syncthreads();  // An earlier call may still be reading.
        if (lane_index() == 0) of_warp[warp_index()] = value;
        __syncthreads();
        const int warps = lanes / WARP, first = warp_index() & -warps;
        value = of_warp[first];
        for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp[first + warp]);
        return value;
    }

    // Over all the threads that must then call `reduce` together.
    DEVICE bool any(bool condition) const {
        return lanes <= WARP ? __any_sync(ALL_LANES, condition) : __syncthreads_or(condition);
    }
};

// A row times a power of four.
template <typename T> struct Row {
    const T* values;
    T scale = 1, norm = 0;

    DEVICE T inverse_norm() const { return norm == 0 ? 0 : 1 / norm; }

    // Brings the largest magnitude, or else the floor, near 1.
    DEVICE void rescale(const Share<T>& share, double floor) {
        T largest = 0;
        for (i64 j = share.lane(); j < share.width; j += share.lanes)
            largest = fmax(largest, fabs(values[j]));
        const double bound = fmax(double(share.reduce(largest, Max{})), floor);
        int exponent = 0;
        if (isfinite(bound)) frexp(bound, &exponent);
        exponent = min(max(exponent, -Range<T>::MAX_SHIFT), +Range<T>::MAX_SHIFT);
        scale = T(ldexp(1.0, -(exponent & ~1)));
    }
};

template <typename T> struct Sums {
    T xy = 0, xx = 0, yy = 0;
};

// Each span is summed apart, so no running sum grows long.
template <typename T> DEVICE Sums<T> sums_of(const Share<T>& share, const Row<T>& x, const Row<T>& y) {
    Sums<T> all;
    for (i64 start = 0; start < share.width; start += share.span()) {
        Pack<T> xs[PACKS], ys[PACKS];
#pragma unroll
        for (int pack = 0; pack < PACKS; ++pack) {
            xs[pack] = share.read(x.values, share.column(start, pack));
            ys[pack] = share.read(y.values, share.column(start, pack));
        }
        Sums<T> span;
#pragma unroll
        for (int i = 0; i < PACKS * PACK<T>; ++i) {
            const T a = xs[i / PACK<T>][i % PACK<T>] * x.scale;
            const T b = ys[i / PACK<T>][i % PACK<T>] * y.scale;
            span.xy += a * b, span.xx += a * a, span.yy += b * b;
        }
        all.xy += span.xy, all.xx += span.xx, all.yy += span.yy;
    }
    return {share.reduce(all.xy, Sum{}), share.reduce(all.xx, Sum{}), share.reduce(all.yy, Sum{})};
}

// Sets the rows' norms, and their scales where the sums left the range, and gives the cosine.
template <typename T> DEVICE T measure(const Share<T>& share, Row<T>& x, Row<T>& y, double floor) {
    Sums<T> sums = sums_of(share, x, y);
    T x_floor = T(floor), y_floor = x_floor;
    const T least = fmin(fmin(sums.xx, sums.yy), fabs(sums.xy));
    const T most = fmax(fmax(sums.xx, sums.yy), x_floor);
    if (share.any(!(least > Range<T>::SMALL && most < Range<T>::LARGE))) {
        x.rescale(share, floor), y.rescale(share, floor);
        x_floor = T(floor * x.scale), y_floor = T(floor * y.scale);
        sums = sums_of(share, x, y);
    }
    x.norm = Max{}(sqrt(sums.xx), x_floor), y.norm = Max{}(sqrt(sums.yy), y_floor);
    return Min{}(Max{}(sums.xy * x.inverse_norm() * y.inverse_norm(), T(-1)), T(1));
}

// `y_rows` is `rows`, or 1 for a shared y. Threads past the last row do it again, and write nothing.
template <typename T>
__global__ void __launch_bounds__(THREADS) cosines(
    const T* __restrict__ x, const T* __restrict__ y, i64 rows, i64 y_rows, i64 width, int lanes,
    double floor, T* similarity, T* x_norm, T* y_norm) {
    const Share<T> share{width, lanes};
    const i64 row = i64(blockIdx.x) * share.rows_per_block() + share.row_in_block();
    Row<T> u{x + min(row, rows - 1) * width}, v{y + min(row, y_rows - 1) * width};
    const T cosine = measure(share, u, v, floor);
    if (share.lane() != 0) return;
    if (row < rows) similarity[row] = cosine, x_norm[row] = u.norm / u.scale;
    if (row < y_rows) y_norm[row] = v.norm / v.scale;
}

// The gradient of one row of a pair, as a mix of the two.
template <typename T> struct Gradient {
    T toward, away, scale, other_scale, root;

    DEVICE Gradient(const Row<T>& own, const Row<T>& other, T cosine, T grad)
        : scale(own.scale), other_scale(other.scale), root(scale == 1 ? 1 : sqrt(scale)) {
        constexpr T REACH = Range<T>::GRAD_REACH, INVERSE = 1 / REACH;
        if (fabs(grad) > REACH) grad *= INVERSE * INVERSE, root *= REACH;
        else if (fabs(grad) < INVERSE) grad *= REACH * REACH, root *= INVERSE;
        toward = grad * (own.inverse_norm() * other.inverse_norm());
        away = -grad * (own.inverse_norm() * own.inverse_norm() * cosine);
    }

    DEVICE Pack<T> at(const Pack<T>& own, const Pack<T>& other) const {
        Pack<T> terms;
#pragma unroll
        for (int i = 0; i < PACK<T>; ++i)
            terms[i] = (toward * (other[i] * other_scale) + away * (own[i] * scale)) * root * root;
        return terms;
    }
};

template <typename T> DEVICE void add(Pack<T>& sums, const Pack<T>& terms) {
#pragma unroll
    for (int i = 0; i < PACK<T>; ++i) sums[i] += terms[i];
}

// Any output may be null. `partial` starts as zeros and has a row for each group of `lanes` threads
// in the grid, which adds to it the dy of all its rows. The second read of a row is from the cache.
template <typename T>
__global__ void __launch_bounds__(THREADS) cosine_gradients(
    const T* __restrict__ x, const T* __restrict__ y, const T* __restrict__ grad, i64 rows,
    i64 y_rows, i64 width, int lanes, double floor, T* dx, T* dy, T* partial) {
    const Share<T> share{width, lanes};
    const i64 first = i64(blockIdx.x) * share.rows_per_block();
    const i64 stride = i64(gridDim.x) * share.rows_per_block();
    Pack<T> held[PACKS] = {};  // Where a row is one span, its sums wait here for the last row.

    for (i64 block_row = first; block_row < rows; block_row += stride) {
        const i64 row = block_row + share.row_in_block();
        Row<T> u{x + min(row, rows - 1) * width}, v{y + min(row, y_rows - 1) * width};
        const T cosine = measure(share, u, v, floor);
        if (row >= rows) continue;
        const Gradient<T> of_x(u, v, cosine, grad[row]), of_y(v, u, cosine, grad[row]);
        const bool flushes = width > share.span() || row + stride >= rows;
        for (i64 start = 0; start < width; start += share.span()) {
#pragma unroll
            for (int pack = 0; pack < PACKS; ++pack) {
                const i64 at = share.column(start, pack);
                if (at >= width) break;
                const Pack<T> a = share.read(u.values, at), b = share.read(v.values, at);
                if (dx) share.write(dx + row * width, at, of_x.at(a, b));
                if (dy) share.write(dy + row * width, at, of_y.at(b, a));
                if (!partial) continue;
                add(held[pack], of_y.at(b, a));
                if (!flushes) continue;
                T* sums = partial + (first + share.row_in_block()) * width;
                add(held[pack], share.read(sums, at));
                share.write(sums, at, held[pack]);
                held[pack] = {};
            }
        }
    }
}
