// out[i, j, :] = x[i, picks[j], :], in words of BYTES bytes.

template <int BYTES> struct WordOf { using Type = Pack<u32, BYTES / 4>; };
template <> struct WordOf<2> { using Type = u16; };
template <> struct WordOf<1> { using Type = u8; };

// A 64-bit division takes several times as long as a 32-bit one.
DEVICE i64 quotient(i64 a, i64 b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }

// Neighbouring threads write neighbouring words of `out`, and so read neighbouring words of a slice.
template <int BYTES>
__global__ void __launch_bounds__(THREADS) gather(
    const void* __restrict__ x, i64 count, const i64* __restrict__ picks, i64 picked, i64 width,
    i64 size, void* __restrict__ out) {
    using Word = typename WordOf<BYTES>::Type;
    const i64 start = i64(blockIdx.x) * ROUNDS * THREADS + threadIdx.x;
    Word words[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const i64 at = min(start + round * THREADS, size - 1);
        const i64 slice = quotient(at, width), i = quotient(slice, picked);
        const i64 row = i * count + picks[slice - i * picked];
        words[round] = static_cast<const Word*>(x)[row * width + (at - slice * width)];
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const i64 at = start + round * THREADS;
        if (at < size) static_cast<Word*>(out)[at] = words[round];
    }
}
