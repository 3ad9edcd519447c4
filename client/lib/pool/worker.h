/* What a worker does all its life: it looks for work in gangs, loops and queues, spins, and parks. */
#pragma once

void *worker_main(void *arg);
