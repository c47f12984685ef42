// The scheduler: a fiber per thread, one block at a time.
//
// A warp runs as far ahead of the others as barriers allow, and a lane as far ahead of its warp as
// shuffles allow. So a missing barrier gives a wrong answer in one of the two orders.

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "runtime.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned emulator_lane;
unsigned char emulator_poison;

namespace {

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr unsigned long MAX_SHARED_BYTES = 48 << 10;
// Enough for a sanitizer's report. The odd tail keeps the stacks out of each other's cache sets.
constexpr unsigned long STACK_BYTES = (256 << 10) + 1216;

enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };

// The compiler's own setjmp saves three words, makes no system call, and is left alone by ASan.
using Continuation = void* [5];

struct Fiber {
    Continuation continuation;
    bool started;
    State state;
    Dim3 index;
    const char* site;
    unsigned mask, met;
    unsigned long long value;
};

Fiber fibers[MAX_THREADS];
Fiber* current;
Continuation scheduler;
char* stacks;
unsigned long long exchanged[WARP];

void (*kernel)(void**);
void** arguments;
int threads;
bool reversed;
unsigned long long block_serial;
unsigned long shared_bytes;
char failure[400];

int in_order(int i, int count) { return reversed ? count - 1 - i : i; }

[[noreturn, gnu::noipa]] void jump(Continuation to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void pass(Continuation from, Continuation to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state, const char* site) {
    current->state = state;
    current->site = site;
    pass(current->continuation, scheduler);
}

// A fiber outlives its block, since making one costs system calls.
void serve() {
    for (;;) {
        kernel(arguments);
        wait(DONE, "the kernel's end");
    }
}

[[gnu::noipa]] void start(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    fibers[thread].started = true;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
    current = &fibers[thread];
    threadIdx = current->index;
    emulator_lane = thread % WARP;
    if (current->started) pass(scheduler, current->continuation);
    else start(thread);
}

bool report(const char* fault, const Fiber& one, const Fiber& other) {
    snprintf(failure, sizeof failure, "%s: thread %d is at %s, and thread %d at %s", fault,
             int(&one - fibers), one.site, int(&other - fibers), other.site);
    return false;
}

// Releases the lanes that `first` waits for. If one of them has yet to come, returns that one.
const Fiber* meet(Fiber* warp, int lanes, const Fiber& first) {
    unsigned met = 0;
    for (int lane = 0; lane < lanes; ++lane) {
        const Fiber& fiber = warp[lane];
        if (!(first.mask >> lane & 1) || fiber.state == DONE) continue;
        if (fiber.state != AT_EXCHANGE || fiber.mask != first.mask || fiber.site != first.site)
            return &fiber;
        met |= 1u << lane;
    }
    for (int lane = 0; lane < lanes; ++lane) {
        if (!(met >> lane & 1)) continue;
        exchanged[lane] = warp[lane].value;
        warp[lane].met = met;
        warp[lane].state = READY;
    }
    return nullptr;
}

// Runs a warp until each lane is at a block-wide barrier, or done.
bool run_warp(int first) {
    Fiber* warp = fibers + first;
    const int lanes = threads - first < WARP ? threads - first : WARP;
    for (;;) {
        for (int i = 0; i < lanes; ++i) {
            if (warp[in_order(i, lanes)].state == READY) resume(first + in_order(i, lanes));
            if (*failure) return false;
        }
        const Fiber *waiting = nullptr, *absent = nullptr;
        bool released = false;
        for (int lane = 0; lane < lanes; ++lane) {
            if (warp[lane].state != AT_EXCHANGE) continue;
            waiting = &warp[lane];
            absent = meet(warp, lanes, *waiting);
            released |= !absent;
        }
        if (!waiting) return true;
        if (!released) return report("divergent warp", *waiting, *absent);
    }
}

bool run_block() {
    ++block_serial;
    shared_bytes = 0;
    const int warps = (threads + WARP - 1) / WARP;
    do {
        for (int thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
        for (int i = 0; i < warps; ++i)
            if (!run_warp(in_order(i, warps) * WARP)) return false;
        for (int thread = 1; thread < threads; ++thread)
            if (fibers[thread].site != fibers[0].site)
                return report("divergent barrier", fibers[0], fibers[thread]);
    } while (fibers[0].state != DONE);
    return true;
}

// Flushes subnormal numbers to zero while it lives. A GPU does that to float32 alone, and a CPU
// cannot spare float64, so only the reversed order does it.
struct Flushing {
#ifdef __aarch64__
    static constexpr unsigned BITS = 1 << 24;
    const unsigned before = __builtin_aarch64_get_fpcr();
    static void set(unsigned mode) { __builtin_aarch64_set_fpcr(mode); }
#else
    static constexpr unsigned BITS = 1 << 15 | 1 << 6;  // Results, and operands.
    const unsigned before = __builtin_ia32_stmxcsr();
    static void set(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#endif
    Flushing() { set(reversed ? before | BITS : before); }
    ~Flushing() { set(before); }
};

Dim3 unravel(unsigned long long i, Dim3 extent) {
    return {unsigned(i % extent.x), unsigned(i / extent.x % extent.y),
            unsigned(i / extent.x / extent.y)};
}

}  // namespace

void emulator_barrier(const char* site) { wait(AT_BARRIER, site); }

Exchange emulator_exchange(const char* site, unsigned mask, unsigned long long value) {
    if (!(mask >> emulator_lane & 1)) emulator_fail(site, "the mask leaves out a calling lane");
    current->mask = mask;
    current->value = value;
    wait(AT_EXCHANGE, site);
    return {current->met, exchanged};
}

void emulator_share(void* address, unsigned long size, unsigned long long* last_block) {
    if (*last_block == block_serial) return;
    *last_block = block_serial;
    memset(address, emulator_poison, size);
    if ((shared_bytes += size) > MAX_SHARED_BYTES)
        emulator_fail("__shared__", "more than 48 KiB of shared memory");
}

void emulator_fail(const char* site, const char* fault) {
    snprintf(failure, sizeof failure, "%s, at %s in thread %d", fault, site, int(current - fibers));
    jump(scheduler);
}

// Returns what went wrong, or null.
extern "C" const char* emulator_launch(void (*entry)(void**), void** given, const Dim3* grid,
                                       const Dim3* block, int in_reverse, int poison) {
    if (!stacks || *failure) {
        // A failure abandons fibers in mid-call, and ASan remembers their frames, so start afresh.
        stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
        for (Fiber& fiber : fibers) fiber.started = false;
        *failure = 0;
    }
    kernel = entry, arguments = given, gridDim = *grid, blockDim = *block;
    reversed = in_reverse, emulator_poison = poison;
    const Flushing flushing;
    threads = block->x * block->y * block->z;
    for (int thread = 0; thread < threads; ++thread) fibers[thread].index = unravel(thread, *block);
    const unsigned long long count = 1ull * grid->x * grid->y * grid->z;
    for (unsigned long long i = 0; i < count; ++i) {
        blockIdx = unravel(reversed ? count - 1 - i : i, *grid);
        if (!run_block()) return failure;
    }
    return nullptr;
}
