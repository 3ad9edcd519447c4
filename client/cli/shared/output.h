/* Standard output for people and for scripts: widths, colour, and how a failed write ends. */
#pragma once

#include <jansson.h>
#include <stddef.h>
#include <stdio.h>

enum style { STYLE_PLAIN = 0, STYLE_BOLD = 1, STYLE_RED = 31, STYLE_YELLOW = 33 };

enum { NUMBER_SIZE = 16 };

/* Call before the first write. A closed pipe then ends the process by SIGPIPE, silently. */
void output_begin(void);

/* Flushes standard output, or fails. Returns EXIT_OK. */
int output_flush(void);

/* For commands without operands: fails if cli_option() stopped at one. */
void refuse_operands(int argc, char **argv);

/* False if NO_COLOR is set, or standard output is not a terminal that has colours. */
bool output_has_colour(void);

/* The terminal's columns, or 80. */
int output_width(void);

/* Sets an SGR attribute, if there is colour. */
void output_style(int style);

/* A line in bold. */
void output_heading(const char *text);

/* Ends a line whose cursor is at `column`. What does not fit wraps, at a blank or a comma, back to that
 * column. The text is made inert. */
[[gnu::format(printf, 3, 4)]] void output_wrap(FILE *stream, int column, const char *format, ...);

/* One line of JSON. */
void output_json(const json_t *json);

/* Copies text inertly into exactly `columns` columns: padded, or cut and ended with '~'. Returns `cell`. */
char *text_cell(char *cell, size_t size, const char *text, int columns);

/* The number, or "-" if it is negative. */
char *text_optional(char text[NUMBER_SIZE], int number);

static inline const char *plural(long count)
{
    return count == 1 ? "" : "s";
}
