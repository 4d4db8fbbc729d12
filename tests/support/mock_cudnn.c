/* Enough of cuDNN and cuBLAS for any convolution to be planned: each has one plan, with a
   workspace of an arbitrary size. See mock_cuda.c. */
#include <stddef.h>
#include <stdint.h>

int record_call(const char *call, size_t size);
int create_handle(void **out);

/* From cudnn_graph.h. */
enum { TYPE_INT64 = 3, TYPE_INT32 = 23 };
enum { HEURISTIC_MODE = 200, HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, PLAN_CONFIG = 401 };
enum { PLAN_WORKSPACE = 402, ENGINE_COUNT = 802 };

int cublasCreate_v2(void **out) { return create_handle(out); }
int cudnnCreate(void **out) { return create_handle(out); }
int cudnnSetStream(void **handle, void *stream) { *handle = stream; return 0; }
int cudnnGetStream(void **handle, void **stream) { *stream = *handle; return 0; }
size_t cudnnGetVersion(void) { return 91900; }
const char *cudnnGetErrorString(void) { return "a mock error"; }
void cudnnGetLastErrorString(char *message, size_t size) { if (size) *message = 0; }

int cudnnCreateTensorDescriptor(void **out) { return create_handle(out); }

/* A descriptor stores only its workspace size, in case it is a plan: up to 4 MB. */
int cudnnBackendCreateDescriptor(int type, int64_t **out) {
    static _Atomic int64_t descriptor_count;
    create_handle((void **)out);
    **out = ++descriptor_count * 7919 % 4000 * 1000;
    return 0;
}

static int set_zero_size(size_t *size) { *size = 0; return 0; }
int cudnnGetReductionWorkspaceSize(void *handle, void *descriptor, void *x, void *y, size_t *size) {
    return set_zero_size(size);
}
int cudnnGetReductionIndicesSize(void *handle, void *descriptor, void *x, void *y, size_t *size) {
    return set_zero_size(size);
}

int cudnnBackendSetAttribute(void *descriptor, int attribute) {
    return attribute == HEURISTIC_MODE ? record_call("plan", 0) : 0;
}

int cudnnBackendGetAttribute(int64_t *descriptor, int attribute, int type, int64_t capacity,
                             int64_t *count, void *value) {
    /* A requested descriptor is left as the caller's empty one. */
    int has_value = attribute == HEURISTIC_RESULTS || attribute == CONFIG_ENGINE ||
                   attribute == PLAN_CONFIG;
    if (!has_value && value && capacity == 1) {
        if (type == TYPE_INT64) *(int64_t *)value = attribute == ENGINE_COUNT;
        if (attribute == PLAN_WORKSPACE) *(int64_t *)value = *descriptor;
        if (type == TYPE_INT32) *(int32_t *)value = 0;
        has_value = type == TYPE_INT64 || type == TYPE_INT32;
    }
    if (count) *count = has_value;
    return 0;
}
