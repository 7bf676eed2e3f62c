/* A stand-in for the CUDA driver library. Host memory plays the device, and work is done at once unless it is captured.
 *
 * It is compiled against the real cuda.h, which checks every signature. DRIVER is the CUDA version that it answers as.
 */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define NEEDS_CONTEXT if (!pushed) return CUDA_ERROR_INVALID_CONTEXT

struct CUgraph_st { int count; struct { void *target, *source; size_t size; } copies[8]; };
struct CUstream_st { CUgraph capture; };
struct CUevent_st { long time; };

static __thread int pushed;
static long bytes_copied; /* the clock: a byte takes a millisecond */
int outstanding;          /* what has been made or retained, and not yet released */

static void *make(size_t size) { outstanding++; return calloc(1, size); }
static CUresult release(void *thing) { NEEDS_CONTEXT; outstanding--; free(thing); return CUDA_SUCCESS; }
static void copy(void *target, void *source, size_t size) { memcpy(target, source, size); bytes_copied += size; }

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = DRIVER; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = 0; return ordinal ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, "Stand-in", size); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 8;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = 6;
    else return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    outstanding++;
    *context = (CUcontext)&outstanding;
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { outstanding--; return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { pushed++; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { NEEDS_CONTEXT; pushed--; return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { NEEDS_CONTEXT; *address = (CUdeviceptr)make(size); return 0; }
CUresult cuMemAllocHost(void **address, size_t size) { NEEDS_CONTEXT; *address = make(size); return CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr address) { return release((void *)address); }
CUresult cuMemFreeHost(void *address) { return release(address); }
CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream) {
    NEEDS_CONTEXT;
    memset((void *)target, value, size);
    return CUDA_SUCCESS;
}
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    NEEDS_CONTEXT;
    CUgraph graph = stream->capture;
    if (graph) graph->copies[graph->count++] = (typeof(*graph->copies)){(void *)target, (void *)source, size};
    else copy((void *)target, (void *)source, size);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { NEEDS_CONTEXT; *stream = make(sizeof **stream); return 0; }
CUresult cuStreamDestroy(CUstream stream) { return release(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return stream->capture ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : 0; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    stream->capture = make(sizeof *stream->capture);
    return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { *graph = stream->capture; stream->capture = 0; return 0; }

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    *executable = memcpy(make(sizeof *graph), graph, sizeof *graph);
    return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    CUgraph graph = (CUgraph)executable;
    for (int i = 0; i < graph->count; i++) copy(graph->copies[i].target, graph->copies[i].source, graph->copies[i].size);
    return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return release(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return release(executable); }

CUresult cuEventCreate(CUevent *event, unsigned flags) { NEEDS_CONTEXT; *event = make(sizeof **event); return 0; }
CUresult cuEventDestroy(CUevent event) { return release(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) { event->time = bytes_copied; return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { return CUDA_SUCCESS; }
#undef cuEventElapsedTime /* cuda.h renames it to the second version, which a driver before 12.8 does not export */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    if (!start || !end) return CUDA_ERROR_INVALID_HANDLE;
    *milliseconds = end->time - start->time;
    return CUDA_SUCCESS;
}

/* Each function with the CUDA version that brought this signature, from cudaTypedefs.h. */
#define SINCE(version, function) {#function, version, function}
static const struct { const char *name; int since; void *address; } FUNCTIONS[] = {
    SINCE(2000, cuInit), SINCE(2020, cuDriverGetVersion), SINCE(12000, cuGetProcAddress),
    SINCE(2000, cuDeviceGet), SINCE(2000, cuDeviceGetName), SINCE(2000, cuDeviceGetAttribute),
    SINCE(7000, cuDevicePrimaryCtxRetain), SINCE(11000, cuDevicePrimaryCtxRelease),
    SINCE(4000, cuCtxPushCurrent), SINCE(4000, cuCtxPopCurrent),
    SINCE(3020, cuMemAlloc), SINCE(3020, cuMemAllocHost), SINCE(3020, cuMemFree), SINCE(2000, cuMemFreeHost),
    SINCE(3020, cuMemsetD8Async), SINCE(4000, cuMemcpyAsync),
    SINCE(2000, cuStreamCreate), SINCE(4000, cuStreamDestroy), SINCE(2000, cuStreamSynchronize),
    SINCE(10010, cuStreamBeginCapture), SINCE(10000, cuStreamEndCapture),
    SINCE(11040, cuGraphInstantiateWithFlags), SINCE(10000, cuGraphLaunch),
    SINCE(10000, cuGraphDestroy), SINCE(10000, cuGraphExecDestroy),
    SINCE(2000, cuEventCreate), SINCE(4000, cuEventDestroy), SINCE(2000, cuEventRecord),
    SINCE(2000, cuEventSynchronize), SINCE(2000, cuEventElapsedTime),
};

/* As cuda.h documents it: a version above the driver's is an error, and an unknown function is a null pointer. */
CUresult cuGetProcAddress(
    const char *name, void **address, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status
) {
    *address = NULL;
    if (version > DRIVER) return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++)
        if (!strcmp(name, FUNCTIONS[i].name) && version >= FUNCTIONS[i].since) *address = FUNCTIONS[i].address;
    if (status) *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
