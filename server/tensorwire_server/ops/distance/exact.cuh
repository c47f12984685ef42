// Float64 arithmetic on single rows of any wire type. A team of TEAM neighbouring lanes works on a
// row, and lane i takes every TEAMth group of four features. So only the number of features decides
// the order of a sum.

DEVICE int team_lane() { return threadIdx.x % TEAM; }
DEVICE u32 team_mask() { return ((1u << TEAM) - 1) << (lane_index() - team_lane()); }

template <typename Combine> DEVICE double team_reduce(double value, Combine combine) {
    return warp_reduce<TEAM>(value, combine, team_mask());
}

using Four = Pack<double, 4>;

__device__ __noinline__ Four load_four(const void* data, int type, i64 at, i64 count) {
    return with_type(type, [&](auto like) {
        return load_up_to<double, 4>(static_cast<const decltype(like)*>(data) + at, count);
    });
}

struct Row {
    const void* data;
    int type;
    i64 number, features;

    // Zeros past the end.
    DEVICE Four four_from(i64 feature) const {
        return load_four(data, type, number * features + feature, features - feature);
    }

    // Whether it is made of whole, aligned runs of four floats or doubles, as most rows are.
    DEVICE bool plain() const {
        return (type == TYPE_CODE<float> || type == TYPE_CODE<double>) && features % 4 == 0 &&
               is_aligned<4>(static_cast<const float*>(data));
    }

    // `four_from` for such a row, with no call between one load and the next.
    DEVICE Four plain_four(i64 feature) const {
        const i64 at = number * features + feature;
        if (type == TYPE_CODE<double>) return load<4>(static_cast<const double*>(data) + at);
        const Pack<float, 4> four = load<4>(static_cast<const float*>(data) + at);
        return {{four[0], four[1], four[2], four[3]}};
    }
};

// Folds `add(sum, a[i], b[i])` over two rows, and gives the whole team the result.
template <typename Combine, typename Add>
DEVICE double fold(Row a, Row b, Combine combine, Add add) {
    double sum = 0;
    const auto take = [&](const Four& x, const Four& y) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum = add(sum, x[i], y[i]);
    };
    if (a.plain() && b.plain()) {
#pragma unroll 1
        for (i64 feature = 4 * team_lane(); feature < a.features; feature += 4 * TEAM)
            take(a.plain_four(feature), b.plain_four(feature));
    } else {
#pragma unroll 1
        for (i64 feature = 4 * team_lane(); feature < a.features; feature += 4 * TEAM)
            take(a.four_from(feature), b.four_from(feature));
    }
    return team_reduce(sum, combine);
}

// `R` is `Row`, or any other form of a row that has the `fold` above.
template <typename Step, typename R> DEVICE double fold(R a, R b, double p = 0) {
    const auto add = [&](double sum, double x, double y) { return Step::add(sum, x, y, p); };
    return fold(a, b, typename Step::Combine{}, add);
}

DEVICE double scaled_product(Row a, double a_scale, Row b, double b_scale) {
    return fold(a, b, Sum{}, [&](double sum, double x, double y) {
        return fma(x * a_scale, y * b_scale, sum);
    });
}

// A row times `scale`, a power of two, has `squares` as its squared length. Both suit type T.
template <typename T = double> struct Length {
    double scale = 1, squares;

    DEVICE explicit Length(Row row) : squares(scaled_product(row, 1, row, 1)) {
        if (squares > 0x1p-60 && squares < 0x1p60) return;
        const double largest = fold(row, row, Max{}, [](double most, double x, double) {
            return Max{}(most, fabs(x));
        });
        constexpr int LIMIT = sizeof(T) == 4 ? 120 : 1000;
        scale = ldexp(1.0, -min(max(ilogb(largest), -LIMIT), LIMIT));
        squares = scaled_product(row, scale, row, scale);
    }

    // What takes the scaled row to length 1. A zero row stays zero.
    DEVICE double inverse() const { return squares == 0 ? 0 : 1 / sqrt(squares); }
};

// A row v as the point (v - centre) unit, after v is taken to length 1 if `normalise` is set.
struct Point {
    Row row;
    const double* centre;
    double unit, scale = 1, inverse = 1;

    DEVICE Point(Row row, bool normalise, const double* centre, double unit)
        : row(row), centre(centre), unit(unit) {
        if (!normalise) return;
        const Length<> length(row);
        scale = length.scale, inverse = length.inverse();
    }

    // Calls `use(feature, four)` for this lane's share of `width` coordinates, padded with zeros.
    template <typename Use> DEVICE void visit(i64 width, Use use) const {
#pragma unroll 1
        for (i64 feature = 4 * team_lane(); feature < width; feature += 4 * TEAM) {
            Four four = row.four_from(feature);
            const Four origin = load_up_to<double, 4>(centre + feature, row.features - feature);
#pragma unroll
            for (int i = 0; i < 4; ++i) four[i] = (four[i] * scale * inverse - origin[i]) * unit;
            use(feature, four);
        }
    }
};

DEVICE double exact_cosine(Row a, Row b) {
    const Length<> of_a(a), of_b(b);
    const double product = scaled_product(a, of_a.scale, b, of_b.scale);
    // One root for both, so that equal rows give exactly 1.
    const double lengths = sqrt(of_a.squares * of_b.squares);
    return cosine_distance(lengths == 0 ? 0 : product / lengths);
}

template <typename R> DEVICE double exact_norm(R a, R b, double p) {
    const auto root = [&](double sum) { return p == 2 ? sqrt(sum) : exact_power(sum, 1 / p); };
    const double sum = p == 2 ? fold<Square>(a, b) : fold<Power>(a, b, p);
    if (in_range(sum)) return root(sum);
    const double largest = fold<Largest>(a, b);
    if (largest == 0 || !isfinite(largest)) return largest;
    return largest * root(fold(a, b, Sum{}, [&](double sum, double x, double y) {
        return Power::add(sum, (x - y) / largest, 0.0, p);
    }));
}

// Scaled, where the plain sum overflows although the rows are finite.
DEVICE double exact_product(Row a, Row b) {
    const double plain = fold<Product>(a, b);
    if (isfinite(plain)) return plain;
    const double scaled = scaled_product(a, PRODUCT_SCALE, b, PRODUCT_SCALE);
    return isfinite(scaled) ? scaled / PRODUCT_SCALE / PRODUCT_SCALE : plain;
}

// This lane's share of the bits in which two rows of `size` bytes differ.
template <typename Word> DEVICE u32 differing_words(const u8* a, const u8* b, int size) {
    const Word *x = reinterpret_cast<const Word*>(a), *y = reinterpret_cast<const Word*>(b);
    u32 count = 0;
#pragma unroll 1
    for (int word = team_lane(); word < size / int(sizeof(Word)); word += TEAM)
        count += __popc(x[word] ^ y[word]);
    return count;
}

// For two rows of one unsigned type.
DEVICE double exact_bits(Row a, Row b) {
    const int size = a.features * with_type(a.type, [](auto like) { return sizeof like; });
    const u8* x = static_cast<const u8*>(a.data) + a.number * size;
    const u8* y = static_cast<const u8*>(b.data) + b.number * size;
    const u32 own = size % 4 ? differing_words<u8>(x, y, size) : differing_words<u32>(x, y, size);
    return team_reduce(own, Sum{});
}

// The distance to within about `features` roundings of float64, at any scale.
DEVICE double exact_distance(Row a, Row b, int metric, double p) {
    switch (metric) {
        case DIFFERING: return fold<Differing>(a, b);
        case CITYBLOCK: return fold<Absolute>(a, b);
        case SQEUCLIDEAN: return fold<Square>(a, b);
        case CHEBYSHEV: return fold<Largest>(a, b);
        case COSINE: return exact_cosine(a, b);
        case NEG_DOT: return 0 - exact_product(a, b);
        default: return exact_norm(a, b, p);
    }
}
