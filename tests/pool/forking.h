#pragma once

/* ThreadSanitizer and qemu-user cannot start threads in the child of a threaded process. */
#if defined(__SANITIZE_THREAD__) || defined(UNDER_QEMU)
enum { CHILD_MAY_START_THREADS = false };
#else
enum { CHILD_MAY_START_THREADS = true };
#endif
