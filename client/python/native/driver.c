#include "client/python/native/driver.h"

#include <ctype.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

#include "common/sys/text.h"

enum { MOST_DEVICES = 64, HSA_SYSTEM_INFO_VERSION_MAJOR = 0 };

/* Each call returns 0 for success. Both drivers name a device by its index among the visible ones. */
struct driver {
    int (*count)(int *devices);
    int (*context_state)(int device, unsigned *flags, int *active);
    int (*bus_id)(char *address, int size, int device);
    int (*current_device)(int *device);
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct driver cuda, hip;
static int (*hsa_system_info)(int attribute, void *value);
static bool in_use_at_fork, inherited;

static uint64_t active_devices;
static int last_current = -1;
static char chosen[ADDRESS_SIZE];

static void adopt_cuda(const void *found)
{
    pthread_mutex_lock(&lock);
    cuda = *(const struct driver *)found;
    pthread_mutex_unlock(&lock);
}

static void adopt_hip(const void *found)
{
    pthread_mutex_lock(&lock);
    hip = *(const struct driver *)found;
    pthread_mutex_unlock(&lock);
}

static void adopt_hsa(const void *found)
{
    hsa_system_info = *(void *const *)found;
}

static void find_calls(struct library *library, void (*adopt)(const void *found), const char *const names[4])
{
    void *handle = library->handle;
    struct driver found = {dlsym(handle, names[0]), dlsym(handle, names[1]), dlsym(handle, names[2]),
                           dlsym(handle, names[3])};
    if (found.count && found.context_state && found.bus_id && found.current_device)
        library_note(library, adopt, &found, sizeof found);
}

bool driver_identify(struct library *library)
{
    static const char *const cuda_calls[] = {"cuDeviceGetCount", "cuDevicePrimaryCtxGetState",
                                             "cuDeviceGetPCIBusId", "cuCtxGetDevice"};
    static const char *const hip_calls[] = {"hipGetDeviceCount", "hipDevicePrimaryCtxGetState",
                                            "hipDeviceGetPCIBusId", "hipGetDevice"};
    if (text_starts_with(library->file, "libcuda.so"))
        find_calls(library, adopt_cuda, cuda_calls);
    else if (text_starts_with(library->file, "libamdhip64"))
        find_calls(library, adopt_hip, hip_calls);
    else if (text_starts_with(library->file, "libhsa-runtime64"))
        library_note(library, adopt_hsa, &(void *){dlsym(library->handle, "hsa_system_get_info")},
                     sizeof(void *));
    else
        return false;
    return true;
}

/* Until cuInit(), every CUDA call fails and does nothing. Every HIP call initialises HIP, so it is asked only
 * once the HSA runtime below it, which behaves as CUDA does, says that it is running. */
static const struct driver *driver_in_use(int *devices)
{
    uint16_t version;
    if (inherited)
        return nullptr;
    if (cuda.count && cuda.count(devices) == 0)
        return &cuda;
    if (hip.count && hsa_system_info && hsa_system_info(HSA_SYSTEM_INFO_VERSION_MAJOR, &version) == 0 &&
        hip.count(devices) == 0)
        return &hip;
    return nullptr;
}

bool driver_is_in_use(void)
{
    int devices;
    pthread_mutex_lock(&lock);
    bool in_use = driver_in_use(&devices);
    pthread_mutex_unlock(&lock);
    return in_use;
}

static void choose(const struct driver *driver, int device)
{
    char address[ADDRESS_SIZE] = "";
    if (driver->bus_id(address, sizeof address - 1, device) != 0)
        return;
    for (size_t i = 0; i < sizeof address; i++)
        chosen[i] = (char)tolower(address[i]);
}

static bool has_several(uint64_t devices)
{
    return devices & (devices - 1);
}

void driver_poll(void)
{
    int devices = 0;
    pthread_mutex_lock(&lock);
    const struct driver *driver = driver_in_use(&devices);
    uint64_t active = 0;
    for (int device = 0; driver && device < devices && device < MOST_DEVICES; device++) {
        unsigned flags;
        int is_active = 0;
        if (driver->context_state(device, &flags, &is_active) == 0 && is_active)
            active |= UINT64_C(1) << device;
    }
    if (active && active != active_devices && !has_several(active))
        choose(driver, __builtin_ctzll(active));
    active_devices = active;
    pthread_mutex_unlock(&lock);
}

void driver_poll_current(void)
{
    int devices, current;
    /* The program's own thread must not wait behind a poll that the driver is holding up. */
    if (pthread_mutex_trylock(&lock) != 0)
        return;
    const struct driver *driver = driver_in_use(&devices);
    /* A CUDA context need not be a primary one. HIP names device 0 as current before any is picked. */
    bool undecided = has_several(active_devices) || (!active_devices && driver == &cuda);
    if (driver && undecided && driver->current_device(&current) == 0) {
        /* A program may switch devices for a moment, so it takes two looks in a row to move a member. */
        if (current == last_current || !*chosen)
            choose(driver, current);
        last_current = current;
    }
    pthread_mutex_unlock(&lock);
}

bool driver_device(char address[ADDRESS_SIZE])
{
    if (pthread_mutex_trylock(&lock) != 0)
        return false;
    memcpy(address, chosen, sizeof chosen);
    pthread_mutex_unlock(&lock);
    return *address;
}

void driver_before_fork(void)
{
    in_use_at_fork = inherited || driver_is_in_use();
}

void driver_in_forked_child(void)
{
    pthread_mutex_init(&lock, nullptr);
    inherited = in_use_at_fork;
    active_devices = 0;
    *chosen = '\0';
}
