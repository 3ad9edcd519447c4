#include "common/sys/text.h"

#include <ctype.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

long text_number(const char *text, long maximum)
{
    if (!text)
        return -1;
    text += strspn(text, " \t");
    if (!isdigit((unsigned char)*text))
        return -1;
    char *end;
    unsigned long number = strtoul(text, &end, 10);
    return end[strspn(end, " \t\r\n")] || number > (unsigned long)maximum ? -1 : (long)number;
}

/* The length of the character at `text` if it is UTF-8 and safe to show, else 0. */
static size_t inert_length(const unsigned char *text)
{
    static const uint32_t shortest_form[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*text < 0x80)
        return *text >= ' ' && *text != 0x7f;
    if (*text < 0xc0 || *text >= 0xf8)
        return 0;
    size_t length = *text >= 0xf0 ? 4 : *text >= 0xe0 ? 3 : 2;
    uint32_t code = *text & (0x7f >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    bool valid = code >= shortest_form[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
    bool control = code < 0xa0 || (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return valid && !control ? length : 0;
}

char *text_copy_inert(char *copy, size_t size, const char *text)
{
    size_t used = 0;
    while (*text) {
        size_t inert = inert_length((const unsigned char *)text), length = inert ? inert : 1;
        if (used + length >= size)
            break;
        memmove(copy + used, inert ? text : "?", length);
        used += length;
        text += length;
    }
    copy[used] = '\0';
    return copy;
}

bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static uint64_t fnv(uint64_t hash, const unsigned char *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ bytes[i]) * UINT64_C(0x100000001b3);
    return hash;
}

uint64_t text_hash(uint64_t seed, const void *bytes, size_t length)
{
    return fnv(fnv(UINT64_C(0xcbf29ce484222325), (const unsigned char *)&seed, sizeof seed), bytes, length);
}

bool text_ends_with(const char *text, const char *suffix)
{
    return strlen(text) >= strlen(suffix) && strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

bool text_is_one_of(const char *word, const char *list)
{
    size_t length = strlen(word);
    for (const char *at = list; length && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}
