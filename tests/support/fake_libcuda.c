// Stands in for NVIDIA's driver, with one card. FAKE_GPU is "MAJOR MINOR CUDA_VERSION"; without it, the driver fails.
#include <stdio.h>
#include <stdlib.h>

enum { NO_DEVICE = 100, INVALID_DEVICE = 101, MAJOR = 75, MINOR = 76 };

static int major, minor, version;

int cuInit(unsigned flags) {
    const char *gpu = getenv("FAKE_GPU");
    return gpu && sscanf(gpu, "%d %d %d", &major, &minor, &version) == 3 ? 0 : NO_DEVICE;
}
int cuDriverGetVersion(int *out) { return *out = version, 0; }
int cuDeviceGetCount(int *out) { return *out = 1, 0; }
int cuDeviceGet(int *out, int index) { return *out = index, index ? INVALID_DEVICE : 0; }
int cuDeviceGetName(char *out, int size, int device) { return snprintf(out, size, "Fake %d%d", major, minor), 0; }
int cuDeviceGetAttribute(int *out, int which, int device) {
    return *out = which == MAJOR ? major : which == MINOR ? minor : 0, 0;
}
