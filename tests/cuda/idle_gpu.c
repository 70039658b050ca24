/* A stand-in for NVIDIA's libraries: one GPU whose memory is the host's, and whose kernels do nothing.
 *
 * On it, the real CUDA provider of ONNX Runtime starts, places each node, and checks what each kernel is given.
 * Every result reads as zeros. Every function that is not defined here just reports success.
 */

#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#define GIGABYTE ((size_t)1 << 30)

static cudaError_t allocate(void **pointer, size_t size) {
    return posix_memalign(pointer, 256, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size); }
cudaError_t cudaMallocHost(void **pointer, size_t size) { return allocate(pointer, size); }
cudaError_t cudaFree(void *pointer) { return free(pointer), cudaSuccess; }
cudaError_t cudaFreeHost(void *pointer) { return free(pointer), cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = 16 * GIGABYTE, cudaSuccess; }

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    kind == cudaMemcpyDeviceToHost ? memset(to, 0, size) : memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned int flags) {
    return *stream = (cudaStream_t)stream, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

size_t cudnnGetVersion(void) { return 91500; }
int cudnnCreate(void **handle) { return *handle = handle, 0; }

/* A recurrent layer asks for the shape of each of its weights, and here has nothing to copy. */
int cudnnGetTensorNdDescriptor(void *tensor, int most, int *dtype, int *rank, int sizes[], int strides[]) {
    for (int axis = 0; axis < most; axis++) sizes[axis] = strides[axis] = 0;
    return *rank = most, 0;
}

/* These are the figures of an A100. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "idle",
        .major = 8,
        .totalGlobalMem = 16 * GIGABYTE,
        .multiProcessorCount = 108,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 48 * 1024,
        .sharedMemPerBlockOptin = 163 * 1024,
        .sharedMemPerMultiprocessor = 164 * 1024,
    };
    return cudaSuccess;
}
