/* Stands in for libnvidia-ml.so.1 and libcuda.so.1, with the declarations of nvml.h and cuda.h.

   The machine has four cards. As on real ones, CUDA numbers them in another order than NVML, NVML keeps a
   descriptor, and neither answers before it is started. Card 0 is hidden from NVML, as by a cgroup, and card 3
   has no rates, as under MIG. While the file that NVML_STUCK names exists, NVML does not start. */

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CARDS = 4 };
enum { NVML_ERROR_UNINITIALIZED = 1, NVML_ERROR_NOT_SUPPORTED = 3, NVML_ERROR_NO_PERMISSION = 4,
       NVML_ERROR_INSUFFICIENT_SIZE = 7 };
enum { CUDA_ERROR_NOT_INITIALIZED = 3 };

typedef struct { unsigned int gpu, memory; } nvmlUtilization_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
typedef struct nvmlDevice_st { unsigned int number; } *nvmlDevice_t;
typedef struct { char bytes[16]; } CUuuid;

static struct nvmlDevice_st cards[CARDS] = {{0}, {1}, {2}, {3}};
static int nvml_started, cuda_started, contexts[CARDS];

int nvmlInit_v2(void) {
    const char *stuck = getenv("NVML_STUCK");
    open("/dev/zero", O_RDONLY);
    while (stuck && !access(stuck, F_OK)) usleep(20000);
    nvml_started = 1;
    return 0;
}

int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned int *count) {
    *count = CARDS;
    return nvml_started ? 0 : NVML_ERROR_UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    if (!index) return NVML_ERROR_NO_PERMISSION;
    *device = &cards[index];
    return 0;
}

int nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int length) {
    if (length < 41) return NVML_ERROR_INSUFFICIENT_SIZE;
    sprintf(uuid, "GPU-00abab%02x-abab-abab-abab-abababababab", device->number);
    return 0;
}

int nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    if (device->number == 3) return NVML_ERROR_NOT_SUPPORTED;
    *rates = (nvmlUtilization_t){.gpu = 40 * device->number, .memory = 5};
    return 0;
}

int nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    unsigned long long total = 80000000000, used = 11000000000 * device->number;
    *memory = (nvmlMemory_t){.total = total, .free = total - used, .used = used};
    return 0;
}

int cuInit(unsigned int flags) { return !(cuda_started = 1); }

int cuDeviceGetCount(int *count) {
    *count = CARDS;
    return cuda_started ? 0 : CUDA_ERROR_NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return !(contexts[device] = 1); }

int cuDevicePrimaryCtxGetState(int device, unsigned int *flags, int *active) {
    *flags = 0, *active = contexts[device];
    return 0;
}

int cuDeviceGetUuid(CUuuid *uuid, int device) {
    memset(uuid->bytes, 0xab, 16);
    uuid->bytes[0] = 0, uuid->bytes[3] = CARDS - 1 - device;
    return 0;
}
