// Runs a grid. Each thread of a block is a coroutine, which gives way while it waits at a barrier.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

constexpr int MOST_THREADS = 1024, WARP = 32, STACK = 1 << 17, MOST_SHARED = 227 << 10;
struct Coordinates { unsigned x; };

// It opens when all its threads that have not finished are waiting.
struct Barrier {
    int running, waiting, openings;

    void open_if_all_wait() {
        if (waiting == running) waiting = 0, ++openings;
    }
};

extern "C" {
Coordinates threadIdx, blockIdx, blockDim, gridDim;
alignas(128) char shared_bytes[MOST_SHARED];
static void (*kernel)(void*, void*);
static void *arguments, *geometry;
static jmp_buf scheduler, threads[MOST_THREADS];
static bool finished[MOST_THREADS];
static unsigned started;
static char stacks[MOST_THREADS][STACK];
static Barrier block, warps[MOST_THREADS / WARP];

static void give_way() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void wait_at(Barrier& barrier) {
    const int before = barrier.openings;
    ++barrier.waiting;
    barrier.open_if_all_wait();
    do give_way();
    while (barrier.openings == before);
}

void __syncthreads() { wait_at(block); }
void wait_for_warp() { wait_at(warps[threadIdx.x / WARP]); }

static void leave(Barrier& barrier) {
    --barrier.running;
    barrier.open_if_all_wait();
}

static void thread() {
    for (;; finished[threadIdx.x] = true) {
        give_way();
        kernel(arguments, geometry);
        leave(block);
        leave(warps[threadIdx.x / WARP]);
    }
}

__attribute__((noinline)) static void resume(ucontext_t* first) {
    if (_setjmp(scheduler)) return;
    if (first) setcontext(first);
    _longjmp(threads[threadIdx.x], 1);
}

void launch(void (*entry)(void*, void*), unsigned grid, unsigned count, unsigned shared, void* a, void* g) {
    for (; started < count; ++started) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[started], 0, STACK};
        makecontext(&context, thread, 0);
        threadIdx.x = started;
        resume(&context);
    }
    kernel = entry, arguments = a, geometry = g, gridDim.x = grid, blockDim.x = count;
    for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x) {
        memset(shared_bytes, 0xFF, shared);  // a NaN in every type
        for (unsigned n = 0; n < count; ++n) finished[n] = false, ++block.running, ++warps[n / WARP].running;
        while (block.running)
            for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x)
                if (!finished[threadIdx.x]) resume(nullptr);
    }
}
}
