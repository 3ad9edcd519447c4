/* Asks the CUDA or HIP driver which device this process uses. It loads no driver and initialises none: a
 * process whose driver is initialised cannot use a device after fork(). */
#pragma once

#include "client/python/native/libraries.h"

enum { ADDRESS_SIZE = 32 };

/* Takes note of a library if it is a driver, and returns whether it is. */
bool driver_identify(struct library *library);

/* Whether the program has initialised a driver. */
bool driver_is_in_use(void);

/* Looks at which devices have a context. It can wait for the driver. */
void driver_poll(void);

/* Where several devices have a context, the one that is current on the calling thread decides. */
void driver_poll_current(void);

/* Copies the PCI address that the polls have settled on. False if there is none yet. */
bool driver_device(char address[ADDRESS_SIZE]);

void driver_before_fork(void);
void driver_in_forked_child(void);
