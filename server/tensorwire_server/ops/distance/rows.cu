// Passes over single rows, a team to each.

// The two factors that take each row to length 1. Their product might not be representable.
template <typename T>
__global__ void __launch_bounds__(THREADS, 4)
    unit_factors(const void* rows, int type, i64 count, i64 features, T* factors) {
    const i64 number = grid_thread() / TEAM;
    if (number >= count) return;
    const Length<T> length(Row{rows, type, number, features});
    if (team_lane() == 0)
        store<2, T>(factors + 2 * number, {{T(length.scale), T(length.inverse())}});
}

// Writes rows as points for cuBLAS, and their squared lengths. `points` is (blocks, count, depth),
// so that each block of features is a matrix of its own. `depth` is a multiple of 4.
template <typename T>
__global__ void __launch_bounds__(THREADS, 4)
    make_points(const void* rows, int type, i64 count, i64 features, bool normalise,
                const double* centre, int blocks, int depth, T* points, T* squares) {
    const i64 number = grid_thread() / TEAM;
    if (number >= count) return;
    double sum = 0;
    const Point point(Row{rows, type, number, features}, normalise, centre, 1);
    point.visit(blocks * depth, [&](int feature, Four four) {
        Pack<T, 4> rounded;
#pragma unroll
        for (int i = 0; i < 4; ++i) rounded[i] = four[i], sum = fma(four[i], four[i], sum);
        store(points + (feature / depth * count + number) * depth + feature % depth, rounded);
    });
    sum = team_reduce(sum, Sum{});
    if (team_lane() == 0) squares[number] = sum;
}

// A finite point among the rows, a thread to each feature. It is the median of a few rows, since
// one outlier would carry off a mean.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    find_centre(const T* rows, i64 count, i64 features, double* centre) {
    constexpr int SAMPLE = 15;
    const i64 feature = grid_thread();
    if (feature >= features) return;
    T sample[SAMPLE], median = 0;
#pragma unroll
    for (int i = 0; i < SAMPLE; ++i) sample[i] = rows[i * count / SAMPLE * features + feature];
#pragma unroll
    for (int i = 0; i < SAMPLE; ++i) {
        int below = 0, above = 0;
#pragma unroll
        for (int j = 0; j < SAMPLE; ++j)
            below += sample[j]<sample[i], above += sample[j]> sample[i];
        if (max(below, above) <= SAMPLE / 2 && isfinite(sample[i])) median = sample[i];
    }
    centre[feature] = median;
}
