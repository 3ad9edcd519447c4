/* What `allot top` knows, and the parts that draw it. */
#pragma once

#include <curses.h>

#include "client/cli/shared/ledger.h"

enum { HISTORY = 128 };

/* What is kept of a member from one refresh to the next. */
struct trace {
    int slot;           /* picks its letter and its colour, and stays the same while it lives */
    int samples;        /* that are known, up to HISTORY */
    float use[HISTORY]; /* CPUs in use for each granted thread, newest first */
};

struct view {
    struct ledger ledger;
    struct trace *traces; /* one for each of the ledger's members */
    json_t *places;       /* each trace's index, by its member's identity */
    char socket[SOCKET_PATH_SIZE];
    int error; /* why the daemon did not answer, as -errno, or 0 */
    int first_row;
};

/* Takes over `reply`. */
void view_update(struct view *view, json_t *reply);
void view_clear(struct view *view);

/* Call once curses has started. */
void paint_begin(bool colour);
attr_t paint_colour(const struct trace *trace);
attr_t paint_alarm(void);

/* Lower case on a member's home, upper case on cores that it has borrowed. */
char paint_letter(const struct trace *trace, bool lent);

/* A bar that is `part` of a character high. */
const char *paint_level(double part);

/* The used and the unused part of a gauge. */
const char *paint_gauge(bool used);

/* Writes at the cursor, up to the right edge, with the text made inert. */
void paint_text(attr_t attributes, int columns, const char *text);

/* These draw in at most `rows` rows from `top` down, and return the rows that they took. */
int draw_map(const struct view *view, int top, int rows);
int draw_members(struct view *view, int top, int rows);
