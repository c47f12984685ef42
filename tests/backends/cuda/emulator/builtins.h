// CUDA's keywords and built-in functions, for g++. No standard header is used, since one would
// take longer to compile than most kernels.

#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define TEXT_OF(x) #x
#define SITE_AT(line) __FILE__ ":" TEXT_OF(line)
#define SITE SITE_AT(__LINE__)

using size_t = unsigned long;
constexpr int warpSize = 32;

template <typename To, typename From> inline To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

// ---- Memory ----

// x86 forgives a misaligned address, and a GPU does not.
inline void* checked_alignment(const char* site, const void* address, size_t alignment) {
    if (reinterpret_cast<size_t>(address) % alignment) emulator_fail(site, "misaligned address");
    return const_cast<void*>(address);
}
#define __builtin_assume_aligned(...) checked_alignment(SITE, __VA_ARGS__)

// The build puts this after each shared variable's declaration.
#define POISON_ONCE_A_BLOCK(variable) \
    static unsigned long long variable##_last_block; \
    emulator_share(&variable, sizeof variable, &variable##_last_block);

template <typename T> inline T __ldg(const T* address) { return *address; }
#define __trap() emulator_fail(SITE, "trap")
inline void prefetch(const void*) {}
inline void __threadfence() {}
inline void __threadfence_block() {}

// Only one fiber runs at a time. Floating-point atomics are left out, as their order is not fixed.
#define ATOMIC_ON(T, name, result) \
    inline T name(T* address, T value) { \
        const T old = *address; \
        *address = result; \
        return old; \
    }
#define ATOMIC(name, result) \
    ATOMIC_ON(int, name, result) \
    ATOMIC_ON(unsigned, name, result) \
    ATOMIC_ON(unsigned long long, name, result)
ATOMIC(atomicAdd, 0ull + old + value)
ATOMIC(atomicSub, 0ull + old - value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)
ATOMIC_ON(long long, atomicMax, old > value ? old : value)
ATOMIC_ON(long long, atomicMin, old < value ? old : value)

template <typename T> inline T atomicCAS(T* address, decltype(T()) expected, decltype(T()) value) {
    const T old = *address;
    if (old == expected) *address = value;
    return old;
}

// ---- Warps and blocks ----

enum class Shuffle { INDEX, UP, DOWN, XOR };

template <Shuffle KIND, typename T>
inline T shuffle(const char* site, unsigned mask, T value, int operand, int width = warpSize) {
    const int lane = emulator_lane, first = lane & -width;
    int from = KIND == Shuffle::INDEX ? first + (operand & (width - 1))
               : KIND == Shuffle::UP  ? lane - operand
               : KIND == Shuffle::DOWN ? lane + operand
                                       : lane ^ operand;
    if (from >= first + width || (from < first && KIND == Shuffle::UP)) from = lane;
    const Exchange met = emulator_exchange(site, mask, bits_as<unsigned long long>(value));
    return bits_as<T>(met.lanes >> from & 1 ? met.values[from] : ~0ull / 255 * emulator_poison);
}

// The lanes that brought the same value as `like`.
inline unsigned lanes_with(const Exchange& met, unsigned long long like) {
    unsigned lanes = 0;
    for (int lane = 0; lane < warpSize; ++lane) lanes |= unsigned(met.values[lane] == like) << lane;
    return lanes & met.lanes;
}

template <typename T> inline unsigned match_any(const char* site, unsigned mask, T value) {
    const auto bits = bits_as<unsigned long long>(value);
    return lanes_with(emulator_exchange(site, mask, bits), bits);
}

inline void sync_warp(const char* site, unsigned mask = ~0u) { emulator_exchange(site, mask, 0); }

inline int count_in_block(const char* site, bool predicate) {
    static int count;
    count = 0;
    emulator_barrier(site);
    count += predicate;
    emulator_barrier(site);
    const int result = count;
    emulator_barrier(site);
    return result;
}

#define __shfl_sync(...) shuffle<Shuffle::INDEX>(SITE, __VA_ARGS__)
#define __shfl_up_sync(...) shuffle<Shuffle::UP>(SITE, __VA_ARGS__)
#define __shfl_down_sync(...) shuffle<Shuffle::DOWN>(SITE, __VA_ARGS__)
#define __shfl_xor_sync(...) shuffle<Shuffle::XOR>(SITE, __VA_ARGS__)
#define __ballot_sync(mask, ...) lanes_with(emulator_exchange(SITE, mask, bool(__VA_ARGS__)), 1)
#define __any_sync(mask, ...) int(__ballot_sync(mask, __VA_ARGS__) != 0)
#define __all_sync(mask, ...) int(__ballot_sync(mask, !(__VA_ARGS__)) == 0)
#define __match_any_sync(...) match_any(SITE, __VA_ARGS__)
#define __syncwarp(...) sync_warp(SITE __VA_OPT__(, ) __VA_ARGS__)
#define __syncthreads() emulator_barrier(SITE)
#define __syncthreads_count(...) count_in_block(SITE, __VA_ARGS__)
#define __syncthreads_or(...) int(count_in_block(SITE, __VA_ARGS__) != 0)
#define __syncthreads_and(...) int(count_in_block(SITE, !(__VA_ARGS__)) == 0)

// ---- Bits and integers ----

inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline int __float_as_int(float x) { return bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline double __longlong_as_double(long long x) { return bits_as<double>(x); }
inline long long __double_as_longlong(double x) { return bits_as<long long>(x); }

// A GPU need not keep the sign of a NaN.
inline float half_bits_to_float(unsigned short bits) {
    return (bits & 0x7fff) > 0x7c00 ? __int_as_float(0x7fffffff) : bits_as<_Float16>(bits);
}

template <typename T> inline unsigned short half_bits_of(T value) {
    return bits_as<unsigned short>(_Float16(value));
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += static_cast<signed char>(a >> shift) * static_cast<signed char>(b >> shift);
    return sum;
}

// As common.cuh describes it. Each exchange carries one row's or one column's two words.
inline void multiply_bytes(int (&sums)[4], const int (&a)[4], const int (&b)[2]) {
    const auto exchange = [](int first, int second) {
        const auto both = 1ull * unsigned(second) << 32 | unsigned(first);
        return emulator_exchange(SITE, ~0u, both).values;
    };
    const int lane = emulator_lane;
    unsigned long long columns[8];
    __builtin_memcpy(columns, exchange(b[0], b[1]) + lane % 4 * 8, sizeof columns);
    for (int half = 0; half < 2; ++half) {
        const unsigned long long* row = exchange(a[half], a[half + 2]) + lane / 4 * 4;
        for (int i = 0; i < 8; ++i) {
            int& sum = sums[2 * half + i / 4];
            sum = __dp4a(row[i % 4] >> 32, columns[i] >> 32, __dp4a(row[i % 4], columns[i], sum));
        }
    }
}

// As on a GPU, min and max skip a NaN.
template <typename A, typename B> inline auto min(A a, B b) -> decltype(a + b) {
    return b < a || a != a ? b : a;
}
template <typename A, typename B> inline auto max(A a, B b) -> decltype(a + b) {
    return b > a || a != a ? b : a;
}
template <typename T> inline T abs(T x) { return x <= 0 ? 0 - x : x; }
inline long long llabs(long long x) { return abs(x); }

// ---- Floating point ----

#define OVERLOADS(name, float_parameters, double_parameters, ...) \
    inline float name##f float_parameters { return __builtin_##name##f(__VA_ARGS__); } \
    inline float name float_parameters { return __builtin_##name##f(__VA_ARGS__); } \
    inline double name double_parameters { return __builtin_##name(__VA_ARGS__); }
#define UNARY(name) OVERLOADS(name, (float x), (double x), x)
#define BINARY(name) OVERLOADS(name, (float x, float y), (double x, double y), x, y)
UNARY(fabs) UNARY(sqrt) UNARY(cbrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(tanh)
UNARY(log) UNARY(log2) UNARY(log1p) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(copysign) BINARY(hypot) BINARY(nextafter)
OVERLOADS(fma, (float x, float y, float z), (double x, double y, double z), x, y, z)
OVERLOADS(ldexp, (float x, int n), (double x, int n), x, n)
OVERLOADS(scalbn, (float x, int n), (double x, int n), x, n)
OVERLOADS(frexp, (float x, int* n), (double x, int* n), x, n)

inline float __log2f(float x) { return log2f(x); }
inline int ilogbf(float x) { return __builtin_ilogbf(x); }
inline int ilogb(double x) { return __builtin_ilogb(x); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
template <typename T> inline T rsqrt(T x) { return 1 / sqrt(x); }
template <typename T> inline bool isnan(T x) { return __builtin_isnan(x); }
template <typename T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> inline bool signbit(T x) { return __builtin_signbit(x); }

inline int __float2int_rn(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(rintf(fmaxf(x, -0x1p31f)));
}

// g++ fuses multiplies and adds as NVRTC does, but not through a volatile.
#define ROUNDED(T, name, operation) \
    inline T name(volatile T a, volatile T b) { \
        const volatile T result = a operation b; \
        return result; \
    }
ROUNDED(float, __fadd_rn, +) ROUNDED(float, __fsub_rn, -)
ROUNDED(float, __fmul_rn, *) ROUNDED(float, __fdiv_rn, /)
ROUNDED(double, __dadd_rn, +) ROUNDED(double, __dsub_rn, -)
ROUNDED(double, __dmul_rn, *) ROUNDED(double, __ddiv_rn, /)
inline float __fmaf_rn(float x, float y, float z) { return fma(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __double2float_rn(double x) { return float(x); }

inline float __double2float_ru(double x) {
    return float(x) < x ? nextafterf(float(x), __builtin_inff()) : float(x);
}
inline float __double2float_rd(double x) { return -__double2float_ru(-x); }
