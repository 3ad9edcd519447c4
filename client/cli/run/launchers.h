/* How many ranks a command line will start on this node. */
#pragma once

#include <stdbool.h>

struct launch {
    bool known;          /* it is a launcher; else a script or a plain program */
    bool script;         /* it may start any number of ranks */
    bool open_mpi;       /* it may be Open MPI's, which binds ranks itself */
    unsigned ranks;      /* 0: it does not say */
    bool per_device;     /* one for each visible device, or `ranks` if there is none */
    const char *devices; /* the device list that it will give its ranks, or NULL; points into argv */
};

/* Sees through wrappers such as env and time. Of nested launchers, the innermost counts. */
struct launch launch_read(char *const *argv);
