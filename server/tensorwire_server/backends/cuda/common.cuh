// What every kernel starts from. There is no #include, so NVRTC needs no toolkit headers.
// Shared memory is static, and so at most 48 KiB a block, which every architecture has.

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// Adds the products of two words' four signed bytes.
DEVICE int dot_bytes(int a, int b, int sum) {
#if __CUDA_ARCH__ >= 610
    return __dp4a(a, b, sum);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
    return sum;
#endif
}

// `multiply_bytes` for cards before Turing, which have no tensor cores for int8.
DEVICE void multiply_bytes_by_shuffles(int (&sums)[4], const int (&a)[4], const int (&b)[2]) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int word = 0; word < 8; ++word) {
        int rows[2], columns[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            rows[i] = __shfl_sync(ALL_LANES, a[word / 4 * 2 + i], 4 * g + word % 4);
            columns[i] = __shfl_sync(ALL_LANES, b[word / 4], 4 * (2 * t + i) + word % 4);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = dot_bytes(rows[i / 2], columns[i % 2], sums[i]);
    }
}

#ifdef __CUDACC_RTC__
DEVICE float half_bits_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Starts to fetch a line of memory into the L1 cache, and does not wait for it.
DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A warp adds the exact product of 16 x 32 and 32 x 8 matrices of int8, on the tensor cores. Lane
// 4g + t brings bytes 4t to 4t + 3 of rows g and g + 8 and of column g, and then those 16 further
// on. It keeps the sums of row g with columns 2t and 2t + 1, and then those of row g + 8.
DEVICE void multiply_bytes(int (&sums)[4], const int (&a)[4], const int (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#elif __CUDA_ARCH__ >= 750
#pragma unroll
    for (int i = 0; i < 4; ++i)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(b[i / 2]));
#else
    multiply_bytes_by_shuffles(sums, a, b);
#endif
}
#endif

// float16, for reading only: T(value) widens it exactly, as it does any other wire type.
struct f16 {
    u16 bits;
    DEVICE operator float() const { return half_bits_to_float(bits); }
};

// EACH_TYPE is written from the table in core/dtypes.py: X(code, type) for every wire type.
template <typename T> constexpr int TYPE_CODE = 0;
#define DECLARE_CODE(code, T) template <> constexpr int TYPE_CODE<T> = code;
EACH_TYPE(DECLARE_CODE)

// Calls `use(T())` for the type T that has this code. An unknown code stops the kernel.
template <typename Use> DEVICE auto with_type(int code, Use use) {
#define USE_TYPE(number, T) case number: return use(T());
    switch (code) { EACH_TYPE(USE_TYPE) }
    __trap();
    return decltype(use(float()))();
}

template <typename A, typename B> constexpr bool is_same = false;
template <typename A> constexpr bool is_same<A, A> = true;

template <typename T> DEVICE T infinity() { return T(__int_as_float(0x7f800000)); }
template <typename T> DEVICE T not_a_number() { return T(__int_as_float(0x7fc00000)); }

// A product that the compiler may not fuse into an addition.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// ---- Where a thread is, in a one-dimensional block and along the grid's x axis ----

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }
DEVICE i64 grid_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE i64 grid_threads() { return i64(gridDim.x) * blockDim.x; }

// ---- Wide loads and stores ----

// The elements in 16 bytes, the most that one instruction moves.
template <typename T> constexpr int PACK = 16 / sizeof(T);

// N neighbouring elements, N a power of two. Their address must be a multiple of ALIGNMENT.
template <typename T, int N = PACK<T>>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    static constexpr int ALIGNMENT = N * sizeof(T) < 16 ? N * sizeof(T) : 16;
    T values[N];
    DEVICE T& operator[](int i) { return values[i]; }
    DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N, typename T> DEVICE bool is_aligned(const T* address) {
    return reinterpret_cast<u64>(address) % Pack<T, N>::ALIGNMENT == 0;
}

template <int N, typename T> DEVICE Pack<T, N> load(const T* address) {
    using P = Pack<T, N>;
    return *static_cast<const P*>(__builtin_assume_aligned(address, P::ALIGNMENT));
}

template <int N, typename T> DEVICE void store(T* address, const Pack<T, N>& pack) {
    using P = Pack<T, N>;
    *static_cast<P*>(__builtin_assume_aligned(address, P::ALIGNMENT)) = pack;
}

// Up to N elements from any address, as type To, with zeros from the `count`th on. It is one wide
// load where the address allows.
template <typename To, int N, typename T>
DEVICE Pack<To, N> load_up_to(const T* address, i64 count) {
    Pack<To, N> result;
    if (count >= N && is_aligned<N>(address)) {
        const Pack<T, N> pack = load<N>(address);
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] = To(pack[i]);
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] = i < count ? To(address[i]) : To(0);
    }
    return result;
}

template <int N, typename T>
DEVICE void store_up_to(T* address, i64 count, const Pack<T, N>& pack) {
    if (count >= N && is_aligned<N>(address)) return store(address, pack);
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (i < count) address[i] = pack[i];
}

// ---- Reductions, in a fixed order ----

struct Sum {
    template <typename T> DEVICE T operator()(T a, T b) const { return a + b; }
};

// Unlike fmax and fmin, these keep a NaN.
struct Max {
    template <typename T> DEVICE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
    // One instruction in place of three.
    DEVICE float operator()(float a, float b) const {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
        return a;
    }
#endif
};

struct Min {
    template <typename T> DEVICE T operator()(T a, T b) const { return a < b || a != a ? a : b; }
};

// Combines each aligned group of LANES lanes, and gives all of them the result. Every lane in
// `mask` must call it.
template <int LANES = WARP, typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine, u32 mask = ALL_LANES) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(mask, value, distance));
    return value;
}

template <int LANES = WARP, typename T> DEVICE T warp_sum(T value) {
    return warp_reduce<LANES>(value, Sum{});
}

// The same over a one-dimensional block of whole warps. Every thread must call it.
template <typename T, typename Combine> DEVICE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, combine);
    __syncthreads();  // An earlier call may still be reading.
    if (lane_index() == 0) of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < blockDim.x / WARP; ++warp) value = combine(value, of_warp[warp]);
    return value;
}

template <typename T> DEVICE T block_sum(T value) { return block_reduce(value, Sum{}); }
