/* The launchers that allot knows: the variables that each gives its ranks, and its command line. */
#pragma once

struct launcher {
    /* The variables that hold a rank's number on this node, how many ranks there are, and the launch's id. */
    const char *rank, *sizes[2], *ids[2];
    const char *defaults_to_one; /* where this variable is set, OMP_NUM_THREADS=1 may be the launcher's own */
    bool starts_anything;        /* a lone task of it is no rank: it is often a shell or another launcher */
    bool binds_ranks;

    /* Words between blanks: its programs, and the flags that give its ranks on each node and in all. */
    const char *programs, *node_flags, *total_flags;
};

/* Ends with an empty entry. Where launchers nest, the later ones start the earlier ones. */
extern const struct launcher launchers[];

/* What a command line will start. It only sizes the count that is exported for programs that cannot ask, and
 * the ranks' own variables replace it, so it errs towards too many ranks or no answer. */
struct launch {
    const struct launcher *launcher; /* the innermost, or null */
    unsigned ranks;                  /* on this node; 0 if the command line does not say */
    bool script;                     /* it is there to start other programs, and may start any number */
    bool python;                     /* it may turn out to start ranks, as many training commands do */
    bool binds_ranks;                /* one of its launchers does */
};

struct launch launch_read(char *const *argv);
