// What the scheduler offers to emulated kernels.

struct Dim3 {
    unsigned x, y, z;
};

// The lanes that met at a warp-wide operation, and the value that each brought.
struct Exchange {
    unsigned lanes;
    const unsigned long long* values;
};

extern "C" {
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned emulator_lane;
// The byte that fills whatever a GPU leaves undefined.
extern unsigned char emulator_poison;

// `site` is "file:line". Threads that wait for each other must do so at one site.
void emulator_barrier(const char* site);
Exchange emulator_exchange(const char* site, unsigned mask, unsigned long long value);
void emulator_share(void* address, unsigned long size, unsigned long long* last_block);
[[noreturn]] void emulator_fail(const char* site, const char* fault);
}
