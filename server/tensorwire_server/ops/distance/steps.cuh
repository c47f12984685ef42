// The one part of a distance that depends on the metric: how a pair of coordinates joins a sum.

// The order is that of `Kind` in rows_on_cuda.py.
enum MetricKind {
    DIFFERING,
    CITYBLOCK,
    EUCLIDEAN,
    SQEUCLIDEAN,
    CHEBYSHEV,
    MINKOWSKI,
    COSINE,
    NEG_DOT,
    BIT_HAMMING
};

// Too long to copy into every place that calls it.
template <typename T> __device__ __noinline__ T exact_power(T base, T exponent) {
    return pow(base, exponent);
}

// In float32 this is two hardware approximations. The logarithm errs by 2 ulp, or by 2⁻²² near 1.
DEVICE float power(float base, float exponent) { return exp2f(exponent * __log2f(base)); }
DEVICE double power(double base, double exponent) { return exact_power(base, exponent); }

// Whether a sum of squares or powers lost nothing that matters to underflow or overflow.
template <typename T> DEVICE bool in_range(T sum) {
    return sum >= T(sizeof(T) == 4 ? 0x1p-80 : 0x1p-960) && sum < infinity<T>();
}

// 1 - cosine, kept in [0, 2].
template <typename T> DEVICE T cosine_distance(T cosine) {
    return Min{}(Max{}(1 - cosine, T(0)), T(2));
}

// A step also has `finish`, which makes a sum a distance. It gives NaN where the sum is in doubt.
// A pair of zeros changes no sum, so rows may be padded.
struct Summed {
    using Combine = Sum;
    static constexpr bool LONG = false;
    template <typename T> static DEVICE T finish(T sum, int metric, T p) { return sum; }
};

struct Differing : Summed {
    static constexpr bool LONG = true;
    template <typename T> static DEVICE T add(T sum, T x, T y, T p) {
        return sum + (isnan(x - y) ? not_a_number<T>() : T(x != y));
    }
};

struct Absolute : Summed {
    template <typename T> static DEVICE T add(T sum, T x, T y, T p) { return sum + fabs(x - y); }
};

struct Largest : Summed {
    using Combine = Max;
    template <typename T>
    static DEVICE T add(T sum, T x, T y, T p) {
        return Max{}(sum, fabs(x - y));
    }
};

struct Square : Summed {
    template <typename T>
    static DEVICE T add(T sum, T x, T y, T p) {
        return fma(x - y, x - y, sum);
    }
    template <typename T> static DEVICE T finish(T sum, int metric, T p) {
        return !in_range(sum) ? not_a_number<T>() : metric == EUCLIDEAN ? sqrt(sum) : sum;
    }
};

struct Power : Summed {
    static constexpr bool LONG = true;
    template <typename T> static DEVICE T add(T sum, T x, T y, T p) {
        return sum + power(fabs(x - y), p);
    }
    // A float32 term t errs by up to 2.1e-7 |log₂ t|. Weighted by their shares of the sum, those
    // logarithms come to at most |log₂ sum| + log₂ features, and the root divides the error by p.
    // So sums far from 1 are in doubt.
    template <typename T> static DEVICE T finish(T sum, int metric, T p) {
        const bool far = sizeof(T) == 4 && fabsf(__log2f(sum)) > 20 * fmaxf(p, 1);
        return far || !in_range(sum) ? not_a_number<T>() : exact_power(sum, 1 / p);
    }
};

// For a cosine, the rows have length 1 by now. Its error is absolute, so a small one is in doubt.
struct Product : Summed {
    template <typename T> static DEVICE T add(T sum, T x, T y, T p) { return fma(x, y, sum); }
    template <typename T> static DEVICE T finish(T sum, int metric, T p) {
        if (metric != COSINE) return isinf(sum) ? not_a_number<T>() : 0 - sum;
        constexpr T SMALL = sizeof(T) == 4 ? SMALL_COSINE_4 : SMALL_COSINE_8;
        return 1 - sum < SMALL ? not_a_number<T>() : cosine_distance(sum);
    }
};

// For bit_hamming, whose coordinates are 32-bit words.
struct DifferingBits {
    using Combine = Sum;
    static constexpr bool LONG = false;
    static DEVICE u32 add(u32 count, u32 a, u32 b, u32) { return count + __popc(a ^ b); }
};
