// Folds each segment of `length` rows of an (outer, count, inner) array. A minimum is the maximum
// of the negated values, negated.

// A sum in float64. That of float64 values also keeps what rounding has taken from it.
template <typename T> struct Total {
    static constexpr bool COMPENSATED = is_same<T, double>;
    double value = 0, error = 0;

    DEVICE static T neutral(double) { return 0; }

    DEVICE void add(double term) {
        const double sum = value + term;
        if constexpr (COMPENSATED) {  // Knuth's TwoSum.
            const double part = sum - value;
            error += (value - (sum - part)) + (term - part);
        }
        value = sum;
    }

    DEVICE void take(T x, double scale) { add(COMPENSATED ? rounded_product(double(x), scale) : x); }

    DEVICE void take_from_lane(int distance) {
        if constexpr (COMPENSATED) error += __shfl_xor_sync(ALL_LANES, error, distance);
        add(__shfl_xor_sync(ALL_LANES, value, distance));
    }

    // An infinite sum has no error to speak of.
    DEVICE double rest() const { return isfinite(value) ? error : 0; }
    DEVICE double whole() const { return value + rest(); }
};

template <typename T> struct Largest {
    T value = -infinity<T>();

    DEVICE static T neutral(double sign) { return T(sign) * -infinity<T>(); }
    DEVICE void take(T x, double sign) { value = Max{}(value, x * T(sign)); }
    DEVICE void take_from_lane(int distance) {
        value = Max{}(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    DEVICE double rest() const { return 0; }
    DEVICE double whole() const { return value; }
};

template <bool FIRST, typename A, typename B> struct Choice { using Type = A; };
template <typename A, typename B> struct Choice<false, A, B> { using Type = B; };

// `lanes` neighbouring threads own one result, and take its rows in turn. Neighbouring results are
// neighbouring columns.
template <typename T, typename Out, bool SUM>
__global__ void __launch_bounds__(THREADS) fold_segments(
    const T* __restrict__ x, i64 count, i64 inner, i64 length, i64 segments, i64 results, int lanes,
    double scale, double divisor, int terms, Out* __restrict__ out) {
    using Fold = typename Choice<SUM, Total<T>, Largest<T>>::Type;
    const i64 result = min(grid_thread() / lanes, results - 1);
    const i64 cell = result / inner, column = result - cell * inner;
    const i64 i = cell / segments, first = (cell - i * segments) * length;
    const int lane = threadIdx.x % lanes, rows = int(min(length, count - first));
    const T* values = x + (i * count + first) * inner + column;
    const T neutral = Fold::neutral(scale);
    Fold fold;
    for (int top = lane; top < rows; top += ROUNDS * lanes) {
        T loaded[ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int row = top + round * lanes;
            loaded[round] = row < rows ? values[row * inner] : neutral;
        }
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) fold.take(loaded[round], scale);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) fold.take_from_lane(distance);
    if (grid_thread() != result * lanes) return;
    Out* target = out + cell * terms * inner + column;
    if (terms == 1) {
        target[0] = Out(fold.whole() / divisor);
    } else {
        target[0] = Out(fold.value), target[inner] = Out(fold.rest());
    }
}
