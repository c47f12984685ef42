// Rows and queries in the forms that the screens read. bounds.py has the proof, and the names.

// The value of middle rank among the lanes that hold a finite one, or 0. Every lane must call it.
DEVICE double warp_median(double value) {
    const u32 finite = __ballot_sync(ALL_LANES, isfinite(value));
    int rank = 0;
    for (u32 lanes = finite; lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const double other = __shfl_sync(ALL_LANES, value, lane);
        rank += other < value || (other == value && lane < lane_index());
    }
    return warp_sum(isfinite(value) && rank == __popc(finite) / 2 ? value : 0);
}

// One block finds a frame from WARP rows: the centre, which is their median, and after it the unit.
// Any finite frame is right, and a good one prunes more.
__global__ void __launch_bounds__(THREADS, 1)
    find_frame(const void* rows, int type, i64 count, i64 features, bool normalise, double* frame) {
    static_assert(THREADS / TEAM == WARP, "a team measures each row of the sample");
    __shared__ double scales[WARP], inverses[WARP], spreads[THREADS / WARP][WARP];
    // Golden-ratio steps fall in with no period that the rows may have.
    const auto sampled = [&](int i) {
        const double turns = i * 0.6180339887498949;
        return Row{rows, type, i64((turns - floor(turns)) * count), features};
    };
    const Point point(sampled(threadIdx.x / TEAM), normalise, nullptr, 1);
    if (team_lane() == 0)
        scales[threadIdx.x / TEAM] = point.scale, inverses[threadIdx.x / TEAM] = point.inverse;
    __syncthreads();

    // From here on, a lane owns a row and a warp four features at a time.
    const int lane = lane_index();
    double spread = 0, size = 0;
    for (i64 feature = 4 * warp_index(); feature < features; feature += 4 * THREADS / WARP) {
        const Four four = sampled(lane).four_from(feature);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (feature + i >= features) break;
            const double value = four[i] * scales[lane] * inverses[lane];
            const double centre = warp_median(value);
            if (lane == 0) frame[feature + i] = centre;
            spread = Max{}(spread, fabs(value - centre)), size = fmax(size, fabs(centre));
        }
    }
    spreads[warp_index()][lane] = spread;
    size = block_reduce(size, Max{});
    if (warp_index() > 0) return;
    for (int warp = 1; warp < THREADS / WARP; ++warp) spread = Max{}(spread, spreads[warp][lane]);
    const double usual = warp_median(spread);
    const double widest = warp_reduce(isfinite(spread) ? spread : 0, Max{});
    const double scale = usual > 0 ? usual : widest > 0 ? widest : size > 0 ? size : 0.5;
    if (lane == 0) frame[features] = ldexp(1.0, -min(max(ilogb(scale) + 1, -900), 900));
}

// The step of a point's stand-in, its squared length, and its distance from the point.
struct Coded {
    float step;
    double squares, miss;
};

// Writes the codes of the point that `visit(use)` goes over, as row `row`. Float codes are just the
// point, rounded.
template <typename Code, typename Visit>
DEVICE Coded encode(Visit visit, Code* codes, i64 row, i64 width) {
    constexpr bool COMPACT = is_same<Code, i8>;
    double peak = 0, squares = 0, misses = 0;
    if (COMPACT) {
        visit([&](i64, Four four) {
#pragma unroll
            for (int i = 0; i < 4; ++i) peak = Max{}(peak, fabs(four[i]));
        });
        peak = team_reduce(peak, Max{});
    }
    // With steps of at least FLOOR, scaling a product by two of them cannot underflow.
    const float step = COMPACT ? fmax(peak / 127, FLOOR) : 1;
    const double per_step = 1 / double(step);
    visit([&](i64 feature, Four four) {
        Pack<Code, 4> coded;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            coded[i] = !COMPACT ? four[i] : peak < WILD ? rint(four[i] * per_step) : 0;
            const double stand_in = double(step) * coded[i];
            squares = fma(stand_in, stand_in, squares);
            misses = fma(four[i] - stand_in, four[i] - stand_in, misses);
        }
        store(codes + code_at<Code>(row, feature, width), coded);
    });
    return {step, team_reduce(squares, Sum{}), sqrt(team_reduce(misses, Sum{}))};
}

// The terms of a stand-in that is within `residual` of its point.
DEVICE Terms terms_for(Coded coded, double residual) {
    const double bias = (coded.squares * (1 - SLACK) - residual * residual * (1 + SLACK)) / 2;
    return {float(bias), float(residual), float(sqrt(coded.squares)), coded.step};
}

// A team to each row. Row i goes to place `first + i` of `codes` and `terms`, or to `places[i]`.
template <typename Code>
__global__ void __launch_bounds__(THREADS, 3)
    code_rows(const void* rows, int type, i64 count, i64 features, bool normalise,
              const double* frame, i64 first, const i64* places, i64 width, Code* codes,
              float* terms) {
    const i64 number = grid_thread() / TEAM;
    if (number >= count) return;
    const i64 place = places ? places[number] : first + number;
    const Point point(Row{rows, type, number, features}, normalise, frame, frame[features]);
    const Coded coded = encode([&](auto use) { point.visit(width, use); }, codes, place, width);
    const double most = sqrt(coded.squares) + coded.miss;
    const double residual =
        most < WILD ? coded.miss + most * FLOAT32_RESIDUAL + FLOOR : not_a_number<double>();
    if (team_lane() == 0) reinterpret_cast<Terms*>(terms)[place] = terms_for(coded, residual);
}

// An integer product is exact, and converting and scaling it rounds three times.
constexpr double CODE_PRODUCT_ERROR = 1.01 * 3 * 0x1p-24;

// `Probes.of` and `Probes.table` of bounds.py, for one query.
template <typename Code>
DEVICE Probe code_query(Row query, int metric, const double* frame, Code* codes, i64 width) {
    const i64 features = query.features;
    const double unit = frame[features];
    const double error = (features + 16) * 0x1p-52, underflow = features * 0x1p-1070;
    const bool flat = metric == NEG_DOT;
    const Point point(query, flat || metric == COSINE, frame, unit);
    double along_centre = 0, centre_length = 0;
    // For neg_dot, the point is the query at length 1, neither centred nor scaled.
    const auto visit = [&](auto use) {
        if (!flat) return point.visit(width, use);
        along_centre = centre_length = 0;
        for (i64 feature = 4 * team_lane(); feature < width; feature += 4 * TEAM) {
            Four four = query.four_from(feature);
            const Four centre = load_up_to<double, 4>(frame + feature, features - feature);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                four[i] = four[i] * point.scale * point.inverse;
                along_centre += four[i] * centre[i], centre_length += fabs(centre[i]);
            }
            use(feature, four);
        }
    };
    const Coded coded = encode(visit, codes, query.number, width);
    const double length = sqrt(coded.squares);

    double gain = metric == EUCLIDEAN ? unit : unit * unit, offset = underflow * gain;
    if (metric == COSINE) offset = 16 * error * gain, gain *= 2;
    bool tame = length + coded.miss < WILD && gain > 1e-290;
    if (flat) {
        along_centre = team_reduce(along_centre, Sum{});
        centre_length = team_reduce(centre_length, Sum{});
        const double norm = point.inverse == 0 ? 0 : 1 / point.inverse / point.scale;
        gain = unit / norm;
        offset = (along_centre + 4 * error * centre_length + underflow) * unit + underflow * gain;
        tame = norm > 1e-290 && norm * (centre_length + WILD / unit) < 1e300;
    }
    const double product_error =
        is_same<Code, i8> ? CODE_PRODUCT_ERROR : 1.01 * features * 0x1p-24;
    const double residual = tame ? coded.miss + FLOOR * (1 + length) : not_a_number<double>();
    return {gain, offset, length, residual, length * (product_error + SLACK), coded.step};
}

// A GPU's own conversion takes a subnormal float32 for zero. A query's answer must not depend on
// whether the host or the device widened it.
DEVICE double widened(Row row, i64 feature, double converted) {
    if (row.type != TYPE_CODE<float> || converted != 0) return converted;
    const int bits = static_cast<const int*>(row.data)[row.number * row.features + feature];
    return (bits & 0x7fffffff) * (bits < 0 ? -0x1p-149 : 0x1p-149);
}

// All that a search does before it reads the corpus, a team to each query. It clears the query's
// `counters` and its places in the table, and copies the query in float64 to `wide`. Each of the
// other outputs may be null: `limits`, set to NaN; the query in float32, with NaN for a value that
// this would change; and its codes and probe.
template <typename Code>
__global__ void __launch_bounds__(THREADS, 2)
    prepare_queries(const void* queries, int type, i64 count, i64 features, int metric,
                    double* wide, float* narrow, const double* frame, i64 width, Code* codes,
                    double* probes, double* limits, u64* counters, i64 k, bool single,
                    void* distances, i64* indices) {
    const i64 query = grid_thread() / TEAM;
    if (query >= count) return;
    const Row given{queries, type, query, features};
    for (i64 feature = 4 * team_lane(); feature < features; feature += 4 * TEAM) {
        const Four four = given.four_from(feature);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (feature + i >= features) break;
            const i64 at = query * features + feature + i;
            const double value = wide[at] = widened(given, feature + i, four[i]);
            if (narrow) narrow[at] = narrowed_exactly(value);
        }
    }
    for (i64 place = team_lane(); place < k; place += TEAM)
        Table{distances, indices, k, single}.set(query * k + place, not_a_number<double>(), NO_ROW);
    if (team_lane() < COUNTERS) counters[query * COUNTERS + team_lane()] = 0;
    if (limits && team_lane() == 0) limits[query] = not_a_number<double>();
    if (!codes) return;
    // Each lane reads back only the features that it wrote.
    const Probe probe =
        code_query(Row{wide, TYPE_CODE<double>, query, features}, metric, frame, codes, width);
    if (team_lane() == 0) reinterpret_cast<Probe*>(probes)[query] = probe;
}

// ---- Heads: see heads.py. A team to each of `count` float32 stand-ins that were `rotated`. ----

// Codes the first `width` - 1 coordinates, and then the length of all the others.
DEVICE Coded encode_head(Row rotated, i8* codes, i64 place, i64 width) {
    double squares = 0;
    const i64 start = width - 4 + 4 * team_lane();
    for (i64 feature = start; feature < rotated.features; feature += 4 * TEAM) {
        const Four four = rotated.four_from(feature);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (feature + i >= width - 1) squares = fma(four[i], four[i], squares);
    }
    const double tail = sqrt(team_reduce(squares, Sum{}));
    const auto visit = [&](auto use) {
        for (i64 feature = 4 * team_lane(); feature < width; feature += 4 * TEAM) {
            Four four = rotated.four_from(feature);
            if (feature + 4 == width) four[3] = tail;
            use(feature, four);
        }
    };
    return encode(visit, codes, place, width);
}

// From the residual and the length of the stand-in that was rotated. A NaN stays one. FLOOR is more
// than the rotation can lose to underflow.
DEVICE double head_residual(double residual, double length, double error, Coded head) {
    return (residual + error * length + head.miss) * (1 + SLACK) + FLOOR * (1 + length);
}

// `whole` has the terms of the stand-ins. `code_rows` explains where the heads go.
__global__ void __launch_bounds__(THREADS, 2)
    code_heads(const float* rotated, i64 count, i64 features, double error, const float* whole,
               i64 first, const i64* places, i64 width, i8* codes, float* terms) {
    const i64 number = grid_thread() / TEAM;
    if (number >= count) return;
    const i64 place = places ? places[number] : first + number;
    const Row row{rotated, TYPE_CODE<float>, number, features};
    const Coded head = encode_head(row, codes, place, width);
    if (team_lane() > 0) return;
    const Terms was = reinterpret_cast<const Terms*>(whole)[number];
    const double residual = head_residual(was.residual, was.length, error, head);
    reinterpret_cast<Terms*>(terms)[place] = terms_for(head, residual);
}

// The float32 stand-ins of queries that `prepare_queries` has made `wide`, in another frame.
__global__ void __launch_bounds__(THREADS, 2)
    query_points(const double* wide, i64 count, i64 features, int metric, const double* frame,
                 i64 width, float* points, double* probes) {
    const i64 query = grid_thread() / TEAM;
    if (query >= count) return;
    const Probe probe =
        code_query(Row{wide, TYPE_CODE<double>, query, features}, metric, frame, points, width);
    if (team_lane() == 0) reinterpret_cast<Probe*>(probes)[query] = probe;
}

// `whole` has the probes of the stand-ins.
__global__ void __launch_bounds__(THREADS, 2)
    code_query_heads(const float* rotated, i64 count, i64 features, double error,
                     const double* whole, i64 width, i8* codes, double* probes) {
    const i64 query = grid_thread() / TEAM;
    if (query >= count) return;
    const Row row{rotated, TYPE_CODE<float>, query, features};
    const Coded head = encode_head(row, codes, query, width);
    if (team_lane() > 0) return;
    const Probe was = reinterpret_cast<const Probe*>(whole)[query];
    const double length = sqrt(head.squares);
    const double residual = head_residual(was.residual, was.length, error, head);
    reinterpret_cast<Probe*>(probes)[query] = {
        was.gain, was.offset, length, residual, length * (CODE_PRODUCT_ERROR + SLACK), head.step};
}
