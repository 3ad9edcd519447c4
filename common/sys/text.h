/* Turning outside text into values, and into text that is safe to show. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A decimal number from 0 to `maximum`, with nothing but blanks around it. Otherwise, or for null, -1. */
long text_number(const char *text, long maximum);

/* Copies as many whole characters as fit. Control characters, direction overrides and bytes that are not
 * UTF-8 become '?', so the copy is valid in JSON and inert on a terminal. Returns `copy`. */
char *text_copy_inert(char *copy, size_t size, const char *text);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* `list` is words between blanks. */
bool text_is_one_of(const char *word, const char *list);

/* FNV-1a, of the seed and the bytes. For naming things, not for resisting collisions. */
uint64_t text_hash(uint64_t seed, const void *bytes, size_t length);
