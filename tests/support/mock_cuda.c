/* The CUDA calls that must do something for ONNX Runtime's CUDA provider to run a whole detector.
   Device memory is host memory, and no kernel runs. Every other call is generated, and succeeds.
   A function declares only the leading arguments that it reads.

   $MOCK_CUDA_LOG          gets a line for each call of interest; see Call in mock_cuda.py
   $MOCK_CUDA_CAPABILITY   is the GPUs' compute capability, by default 90
   $MOCK_CUDA_MAX_BYTES    is the maximum size of one allocation, in bytes
   $MOCK_CUDA_BLOCK_DIR    is a directory: a call blocks while it has a file of that name
   $MOCK_CUDA_REPLAY_MS    is for measuring the host's CPU time: each replay sleeps this long,
                           nothing is logged, and copies that a GPU would make by DMA are skipped
   $CUDA_VISIBLE_DEVICES   lists the GPUs, by single-digit indices */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread int device;
static _Atomic int capturing_thread;

static int is_capturing(void) { return capturing_thread == gettid(); }
static int get_capability(void) { return atoi(getenv("MOCK_CUDA_CAPABILITY") ?: "90"); }

static int get_replay_ms(void) { return atoi(getenv("MOCK_CUDA_REPLAY_MS") ?: "0"); }

static const char *get_visible_devices(void) {
    static const char *gpus; /* the driver reads this once, as it starts */
    return gpus = gpus ?: strdup(getenv("CUDA_VISIBLE_DEVICES"));
}

static void write_log_line(const char *call, size_t size) {
    if (get_replay_ms()) return;
    int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    FILE *log = fopen(getenv("MOCK_CUDA_LOG"), "a");
    fprintf(log, "%s %d %d %c %d %zu\n", call, getpid(), gettid(), get_visible_devices()[2 * device],
            holds_gil(), size);
    fclose(log);
}

int record_call(const char *call, size_t size) {
    write_log_line(call, size);
    if (capturing_thread && capturing_thread != gettid()) write_log_line("violation", 0);
    const char *block_directory = getenv("MOCK_CUDA_BLOCK_DIR");
    if (block_directory) {
        char block_path[4096];
        snprintf(block_path, sizeof block_path, "%s/%s", block_directory, call);
        if (!access(block_path, F_OK)) write_log_line("blocked", 0);
        while (!access(block_path, F_OK)) usleep(5000);
    }
    return 0;
}

static int record_blocking_call(const char *call, size_t size) {
    if (is_capturing()) write_log_line("violation", size);
    return record_call(call, size);
}

int create_handle(void **out) { *out = calloc(1, 64); return 0; }

/* Devices */

static int count_gpus(int *count) { *count = (strlen(get_visible_devices()) + 1) / 2; return 0; }
int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { return count_gpus(count); }
int cudaGetDeviceCount(int *count) { return count_gpus(count); }
int cuDeviceGet(int *out, int index) { *out = index; return 0; }
int cudaSetDevice(int index) { device = index; return 0; }
int cudaGetDevice(int *index) { *index = device; return 0; }
const char *cudaGetErrorString(void) { return "a mock error"; }

int cudaDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) { /* the driver and the runtime number these alike */
    case 5: *value = INT32_MAX; break;          /* the longest grid */
    case 8: case 97: *value = 48 << 10; break;  /* shared memory in a block */
    case 75: *value = get_capability() / 10; break;
    case 76: *value = get_capability() % 10; break;
    default: *value = 1024;
    }
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute) {
    return cudaDeviceGetAttribute(value, attribute);
}

/* Kernels are sized by these. The offsets are those of CUDA 13's cudaDeviceProp. */
int cudaGetDeviceProperties(char *properties) {
    const int fields[][2] = {
        {292, 20},                                    /* totalGlobalMem: 80 GiB */
        {296, 48 << 10},                              /* sharedMemPerBlock */
        {308, 32},                                    /* warpSize */
        {320, 1024},                                  /* maxThreadsPerBlock */
        {324, 1024}, {328, 1024}, {332, 64},          /* maxThreadsDim */
        {336, INT32_MAX}, {340, 65535}, {344, 65535}, /* maxGridSize */
        {360, get_capability() / 10}, {364, get_capability() % 10},
        {384, 132},                                   /* multiProcessorCount */
        {604, 2048},                                  /* maxThreadsPerMultiProcessor */
        {672, 48 << 10},                              /* sharedMemPerBlockOptin */
    };
    memset(properties, 0, 1008);
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        memcpy(properties + fields[i][0], &fields[i][1], sizeof(int));
    return 0;
}

int cudaFuncGetAttributes(int *attributes) {
    attributes[6] = 1024;                         /* maxThreadsPerBlock */
    attributes[8] = attributes[9] = get_capability(); /* ptxVersion and binaryVersion */
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { *count = 2; return 0; }

/* Memory. Blocks are tracked, so that a copy can be classified by its source and target. */

enum kind { PAGEABLE, PINNED, REGISTERED, DEVICE };
static struct block { char *start; size_t size; enum kind kind; struct block *next; } *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static void add_block(char *start, size_t size, enum kind kind) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){start, size, kind, blocks};
    blocks = block;
    pthread_mutex_unlock(&blocks_lock);
}

static int allocate(void **out, size_t size, enum kind kind) {
    if (size > atol(getenv("MOCK_CUDA_MAX_BYTES") ?: "80000000000")) return 2; /* out of memory */
    /* Never freed, and not resident until written: the buffers would exceed host memory. */
    char *start = calloc(1, size + 256);
    *out = start += -(uintptr_t)start % 256;
    add_block(start, size, kind);
    return record_blocking_call(kind == DEVICE ? "allocate" : "pin", size);
}

static struct block find_block(const char *address) {
    pthread_mutex_lock(&blocks_lock);
    struct block *block = blocks;
    pthread_mutex_unlock(&blocks_lock);
    for (; block; block = block->next)
        if (address >= block->start && address < block->start + block->size) return *block;
    return (struct block){.kind = PAGEABLE};
}

int cudaMalloc(void **out, size_t size) { return allocate(out, size, DEVICE); }
int cudaMallocHost(void **out, size_t size) { return allocate(out, size, PINNED); }
int cudaFree(void *start) { return record_blocking_call("free", find_block(start).size); }
int cudaFreeHost(void *start) { return record_blocking_call("unpin", find_block(start).size); }

int cudaHostRegister(void *start, size_t size) {
    if (find_block(start).kind != PAGEABLE) return 712; /* already registered */
    add_block(start, size, REGISTERED);
    return record_blocking_call("register", size);
}

int cudaHostUnregister(void *start) {
    size_t size = find_block(start).size;
    add_block(start, size, PAGEABLE); /* the newest block hides the earlier ones */
    return record_blocking_call("unregister", size);
}

int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = 80ul << 30; return 0; }

/* Streams and graphs. A "violation" is a call that would break a capture: an allocation, a wait,
   a copy to the host, work on another stream, or any call from another thread. A graph keeps only
   the address of host memory that it copies from, and a "stale-copy" is a replay that finds other
   bytes there. */

struct host_read { void *source, *bytes; size_t size; struct host_read *next; };
struct graph { struct host_read *reads; };
static struct graph *capturing_graph;
static void *capturing_stream;

static int enqueue(void *stream) {
    if (is_capturing() && stream != capturing_stream) write_log_line("violation", 0);
    return 0;
}

int cudaStreamCreateWithFlags(void **out) { create_handle(out); return record_call("stream", 0); }
int cudaEventCreateWithFlags(void **out) { return create_handle(out); }
int cudaStreamSynchronize(void) { return record_blocking_call("wait", 0); }
int cudaEventSynchronize(void) { return record_blocking_call("wait", 0); }
int cudaDeviceSynchronize(void) { return record_blocking_call("wait-for-device", 0); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = is_capturing(); return 0; }

int cudaStreamBeginCapture(void *stream) {
    capturing_thread = gettid();
    capturing_stream = stream;
    capturing_graph = calloc(1, sizeof *capturing_graph);
    return record_call("capture", 0);
}

int cudaStreamEndCapture(void *stream, struct graph **out) {
    *out = capturing_graph;
    capturing_thread = 0;
    return 0;
}

int cudaGraphInstantiate(struct graph **out, struct graph *graph) { *out = graph; return 0; }

int cudaGraphLaunch(struct graph *graph) {
    for (struct host_read *read = graph->reads; read; read = read->next)
        if (memcmp(read->source, read->bytes, read->size)) write_log_line("stale-copy", read->size);
    if (get_replay_ms()) {
        static pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER; /* one graph at a time */
        pthread_mutex_lock(&gpu_lock);
        usleep(1000 * get_replay_ms());
        pthread_mutex_unlock(&gpu_lock);
    }
    return record_call("replay", 0);
}

/* Kernels. The compiler turns kernel<<<...>>> into this call, and then a launch. */

typedef struct { unsigned x, y, z; } dim3;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return enqueue(stream);
}

int cudaMemsetAsync(void *to, int value, size_t size, void *stream) { return enqueue(stream); }

/* Copies */

static void record_host_read(void *source, size_t size) {
    struct host_read *read = malloc(sizeof *read);
    void *bytes = memcpy(malloc(size), source, size);
    *read = (struct host_read){source, bytes, size, capturing_graph->reads};
    capturing_graph->reads = read;
}

int cudaMemcpy(void *to, void *from, size_t size) {
    memmove(to, from, size);
    return record_blocking_call("slow-copy", size);
}

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
    enum kind source = find_block(from).kind, target = find_block(to).kind;
    enqueue(stream);
    if (get_replay_ms() && source != PAGEABLE && target != PAGEABLE) return 0;
    if (source == DEVICE && target == DEVICE) return 0; /* a kernel's work, like any other */
    if (is_capturing() && source != DEVICE) record_host_read(from, size);
    if (is_capturing() && target != DEVICE) write_log_line("violation", size);
    memmove(to, from, size);
    if (source == PAGEABLE || target == PAGEABLE) return record_call("slow-copy", size);
    if (source == REGISTERED) return record_call("upload-registered", size);
    return record_call(target == DEVICE ? "upload" : "download", size);
}
