/* Why a member is slow, in plain words, from where its time goes. Pure. docs/slow.md explains each cause. */
#pragma once

#include "proto/work.h"

enum { SENTENCE_SIZE = 320 };

struct situation {
    struct work work; /* as means */
    unsigned cpus;    /* that it may run on */
    unsigned threads; /* its grant */
    double quota;     /* its cgroup's, in CPUs, or 0 for none */
    bool borrows;
};

struct diagnosis {
    const char *cause; /* a name for scripts */
    /* Whole sentences: what it does, and the one change most likely to help. */
    char text[SENTENCE_SIZE], advice[SENTENCE_SIZE];
};

struct diagnosis diagnose(const struct situation *situation);

/* The index of the rank that the others wait for. If none stands out, that of the one that loses the most
 * time. The figures are means. */
size_t find_slowest(const struct work *ranks, size_t count, bool *stands_out);
