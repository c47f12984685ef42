// bit_hamming for cdist, on rows of whole 32-bit words.

// Copies rows of `width` bytes to rows of `length` words, with zeros at the end. A thread to each of
// the `size` words.
__global__ void __launch_bounds__(THREADS)
    pad_words(const u8* rows, i64 width, i64 length, i64 size, u32* words) {
    const i64 at = grid_thread(), first = at % length * 4;
    if (at >= size) return;
    u32 word = 0;
    for (int byte = 0; byte < 4 && first + byte < width; ++byte)
        word |= u32(rows[at / length * width + first + byte]) << 8 * byte;
    words[at] = word;
}

// A block to each tile of matrices of height x width pairs. A row of `out` is `stride` long.
template <typename T>
__global__ void __launch_bounds__(THREADS, 2)
    bit_distances(const u32* x, const u32* y, i64 length, i64 height, i64 width, T* out,
                  i64 stride) {
    const Place tile(height, width);
    const Rows<u32> xs(x, length, tile.matrix * height + tile.row, tile.height);
    const Rows<u32> ys(y, length, tile.matrix * width + tile.column, tile.width);
    out += (tile.matrix * height + tile.row) * stride + tile.column;
    sum_tile<u32, DifferingBits>(xs, ys, 0, [&](Pair pair, u32 count) {
        out[pair.row() * stride + pair.column()] = T(count);
        return false;
    });
}
