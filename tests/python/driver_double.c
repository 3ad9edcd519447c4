/* A double of the documented calls of the CUDA driver, and of HIP with the HSA runtime below it. The test
 * links it under each library's name. It has the devices of support/topology.py, less those that are not
 * visible. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    DEVICES = 8,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    HSA_NOT_INITIALIZED = 0x100b
};

static pid_t initialised_in;
static int visible[DEVICES], visible_count, retained[DEVICES];
thread_local int current = -1; /* not static, so that two copies share it */

/* How often it has been asked anything, and whether that has initialised it. */
int double_questions;

int double_is_initialised(void)
{
    return initialised_in != 0;
}

int cuInit([[maybe_unused]] unsigned flags)
{
    if (initialised_in)
        return initialised_in == getpid() ? 0 : NOT_INITIALIZED;
    char list[64];
    snprintf(list, sizeof list, "%s", getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7");
    for (char *entry = strtok(list, ","); entry; entry = strtok(nullptr, ","))
        visible[visible_count++] = atoi(entry);
    initialised_in = getpid();
    return 0;
}

/* As with the real driver, a child that is forked after cuInit() cannot use it. */
static int check(int device)
{
    double_questions++;
    return initialised_in != getpid() ? NOT_INITIALIZED : device < visible_count ? 0 : INVALID_DEVICE;
}

int cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return check(0);
}

int cuDevicePrimaryCtxRetain(long *context, int device)
{
    *context = device + 1;
    retained[device] = !check(device);
    return check(device);
}

int cuCtxSetCurrent(long context)
{
    current = (int)context - 1;
    return check(current);
}

int cuCtxCreate_v2(long *context, [[maybe_unused]] unsigned flags, int device)
{
    return cuCtxSetCurrent(*context = device + 1);
}

int cuCtxGetDevice(int *device)
{
    *device = current;
    return check(0) ?: current < 0 ? INVALID_CONTEXT : 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = retained[device];
    return check(device);
}

int cuDeviceGetPCIBusId(char *address, int size, int device)
{
    snprintf(address, size, "0000:%02X:00.0", 0x10 + visible[device]);
    return check(device);
}

int hsa_system_get_info([[maybe_unused]] int attribute, void *value)
{
    double_questions++;
    *(unsigned short *)value = 1;
    return initialised_in ? 0 : HSA_NOT_INITIALIZED;
}

/* Every HIP call initialises the runtime. */

int hipGetDeviceCount(int *count)
{
    return cuInit(0) ?: cuDeviceGetCount(count);
}

int hipSetDevice(int device)
{
    return cuInit(0) ?: cuCtxSetCurrent(device + 1);
}

int hipGetDevice(int *device)
{
    *device = current < 0 ? 0 : current;
    return cuInit(0);
}

int hipStreamCreate(long *stream)
{
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(stream, current < 0 ? 0 : current);
}

int hipDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    return cuInit(0) ?: cuDevicePrimaryCtxGetState(device, flags, active);
}

int hipDeviceGetPCIBusId(char *address, int size, int device)
{
    return cuInit(0) ?: cuDeviceGetPCIBusId(address, size, device);
}
