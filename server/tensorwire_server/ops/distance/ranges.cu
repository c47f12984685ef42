// Sets `flag` if a value is NaN, or is not 0 and has a magnitude outside [least, most].
template <typename T>
__global__ void __launch_bounds__(THREADS)
    flag_outside(const T* __restrict__ values, i64 count, T least, T most, int* flag) {
    bool outside = false;
    for (i64 at = grid_thread(); at < count; at += grid_threads()) {
        const T size = fabs(values[at]);
        outside |= !(size <= most) || (size < least && size > 0);
    }
    if (outside) atomicOr(flag, 1);
}
