/* A stand-in for NVIDIA's management library, from which Ray's agents read the use of each GPU.
   Four GPUs of 80 GiB: GPU i is 30i % busy and holds 10i GiB. */

#include <stdio.h>

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "stand-in"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) { snprintf(text, size, "NVIDIA H100"); return 0; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", gpu); return 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) { rates[0] = 30 * (gpu - 1); return 0; }

int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *bytes) {
    bytes[0] = 80ULL << 30;
    bytes[2] = 10ULL * (gpu - 1) << 30;
    bytes[1] = bytes[0] - bytes[2];
    return 0;
}

#define NOT_SUPPORTED(name) int nvmlDeviceGet##name(void) { return 3; }
NOT_SUPPORTED(MigMode)
NOT_SUPPORTED(ComputeRunningProcesses_v3)
NOT_SUPPORTED(ProcessesUtilizationInfo)
NOT_SUPPORTED(PowerUsage)
NOT_SUPPORTED(Temperature)
