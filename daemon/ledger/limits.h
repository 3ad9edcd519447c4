/* What one user may ask of the daemon. Each is far above real use, and each has a refusal that names it. */
#pragma once

enum {
    MAX_CONNECTIONS_PER_USER = 512,
    MAX_MEMBERS_PER_USER = 4096, /* processes and reserved ranks */
    MAX_MESSAGE_BYTES = 64 << 10,
    MAX_NESTING = 16,
    MAX_REQUESTS_PER_SECOND = 20000, /* also the burst */
    MAX_REPORTS_PER_SECOND = 20000,  /* for each member; the rest wait their turn */
    MAX_UNREAD_BYTES_PER_USER = 16 << 20,
};
