/* Measures the members and the load from outside, and notes in the ledger what that changes. */
#pragma once

#include "daemon/ledger/ledger.h"
#include "daemon/node/cpu_load.h"

struct sampler {
    int last_pid_file;
    uint64_t sampled_at;
    uint64_t members_cpu; /* since `load` was read */
    float last_outside;
    struct cpu_load load;
};

void sampler_init(struct sampler *sampler, struct ledger *ledger);
void sampler_run(struct sampler *sampler, struct ledger *ledger, uint64_t now);

/* Forgets the load from outside, which is not measured while the ledger is empty. */
void sampler_rest(struct sampler *sampler, struct ledger *ledger);
void sampler_close(struct sampler *sampler);
