// What the screens and the scoring agree on: the order of the rows, and the form of the candidates.
//
// A screen leaves a bit for each pair of a query and a row, set unless the row is certainly too
// far. These *marks* lie query by query, in the stage's order. Unlike a list they cannot overflow,
// so the host has no need to look at them.

// Some tiles of TILE_COLUMNS rows each, out of `count` rows. Tiles are taken in a shuffled order,
// so that the first stages are a fair sample even of sorted rows, and give tight limits.
struct Stage {
    i64 count, first_tile, tiles, step;

    // The first row of the stage's `tile`th tile. `step` is prime to the number of tiles.
    DEVICE i64 start(i64 tile) const {
        const i64 all_tiles = (count + TILE_COLUMNS - 1) / TILE_COLUMNS;
        return (first_tile + tile) * step % all_tiles * TILE_COLUMNS;
    }
};

// The 32-bit words of marks that one query has for one tile.
constexpr int TILE_WORDS = TILE_COLUMNS / 32;

// A row's stand-in is `step` times its codes. bounds.py names the rest.
struct alignas(16) Terms {
    float bias, residual, length, step;
};

// A query's side of the bound: a column of `Probes.table` in bounds.py, and its codes' step.
struct Probe {
    double gain, offset, length, residual, product_error, step;
};

// Int8 codes lie as a warp loads them for the tensor cores: CODE_DEPTH bytes of each of eight rows,
// then the next CODE_DEPTH bytes of the same eight. Float codes are row-major.
template <typename Code> DEVICE i64 code_at(i64 row, i64 feature, i64 width) {
    if (!is_same<Code, i8>) return row * width + feature;
    return row / 8 * 8 * width + (feature / CODE_DEPTH * 8 + row % 8) * CODE_DEPTH +
           feature % CODE_DEPTH;
}

// The row of an empty place in a table of neighbours, whose distance is NaN.
constexpr i64 NO_ROW = 1ll << NO_ROW_BIT;

// The k nearest rows so far of each query, in order. These are the op's own outputs.
struct Table {
    void* distances;
    i64* indices;
    i64 k;
    bool single;

    DEVICE double distance(i64 at) const {
        return single ? static_cast<float*>(distances)[at] : static_cast<double*>(distances)[at];
    }

    DEVICE void set(i64 at, double distance, i64 row) const {
        if (single) static_cast<float*>(distances)[at] = distance;
        else static_cast<double*>(distances)[at] = distance;
        indices[at] = row;
    }
};
