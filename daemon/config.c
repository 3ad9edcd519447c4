#include "daemon/config.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/memory.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { MAX_DIVISOR = 1024, MAX_FILE_SIZE = 1 << 20 };

/* Each returns null, or what the value should have been. */
static const char *set_divisor(struct config *config, char *value)
{
    long divisor = text_number(value, MAX_DIVISOR);
    config->divisor = divisor;
    config->divisor_set = true;
    return divisor >= 1 ? nullptr : "a whole number from 1 to 1024";
}

static const char *set_reserved(struct config *config, char *value)
{
    bool valid = strcasecmp(value, "none") == 0 || cpuset_parse(&config->reserved, value) == 0;
    return valid ? nullptr : "none, or a list of CPUs below 4096, such as 0-3,48";
}

static const char *set_devices(struct config *config, char *value)
{
    config->devices = (int)text_number(value, MAX_DEVICES);
    return config->devices >= 0 || strcasecmp(value, "auto") == 0 ? nullptr
                                                                  : "auto, or a whole number from 0 to 128";
}

static bool is_pci_id(const char *text)
{
    return strspn(text, "0123456789abcdefABCDEF") == 4;
}

static const char *set_device_ids(struct config *config, char *value)
{
    for (const char *id; (id = strsep(&value, ", \t"));) {
        if (!*id)
            continue;
        if (config->further_count == MAX_FURTHER_IDS)
            return "at most 32 ids";
        if (!is_pci_id(id) || id[4] != ':' || !(strcmp(id + 5, "*") == 0 || (is_pci_id(id + 5) && !id[9])))
            return "PCI ids as `lspci -n` shows them, such as 1e36:c033 or 1e36:*";
        config->further_ids[config->further_count++] = (struct pci_id){
            strtol(id, nullptr, 16), id[5] == '*' ? ANY_MODEL : (int32_t)strtol(id + 5, nullptr, 16)};
    }
    return nullptr;
}

static const char *set_lending(struct config *config, char *value)
{
    static const char *const words[] = {"no", "yes", "off", "on", "false", "true", "0", "1"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (strcasecmp(value, words[i]) == 0) {
            config->lending = i % 2;
            return nullptr;
        }
    }
    return "yes or no";
}

static const struct setting {
    const char *name;
    const char *(*set)(struct config *config, char *value);
} settings[] = {
    {"divisor", set_divisor},       {"reserved", set_reserved}, {"devices", set_devices},
    {"device_ids", set_device_ids}, {"lending", set_lending},
};
enum { SETTING_COUNT = sizeof settings / sizeof *settings };

struct parser {
    struct config config;
    const char *rest;
    int line, error_line;
    int set_on_line[SETTING_COUNT];
    char cause[ERROR_SIZE / 2];
};

#define REFUSE(parser, ...)                                                                                  \
    (snprintf((parser)->cause, sizeof(parser)->cause, __VA_ARGS__), (parser)->error_line = (parser)->line, 0)

/* What is wrong with a line that would be read only in part, or not as it looks, or null. `length` leaves out
 * its comment. */
static const char *line_fault(const char *line, size_t length)
{
    const char *section_end = *line == '[' ? memchr(line, ']', length) : nullptr;
    if (section_end)
        return strchr("#;\r\n", section_end[1 + strspn(section_end + 1, " \t")])
                   ? nullptr
                   : "a section's name needs a line of its own";
    if (memchr(line, ';', length))
        return "a value cannot hold \";\": separate its entries with commas, and start a comment with #";
    if (length && line[length] == '#' && isgraph((unsigned char)line[length - 1]) &&
        isalnum((unsigned char)line[length + 1]))
        return "a value cannot hold \"#\": put a space before a comment";
    for (size_t i = 0; i < length; i++)
        if (!isascii(line[i]))
            return "the setting holds a character that is not ASCII, such as a no-break space or a long dash";
    return nullptr;
}

/* Feeds inih a line at a time, less its comment and its indentation, which inih would read as the
 * continuation of the line before. */
static char *next_line(char *line, int size, void *stream)
{
    struct parser *parser = stream;
    if (!*parser->rest || parser->error_line)
        return nullptr;
    const char *start = parser->rest + strspn(parser->rest, " \t");
    size_t length = *start == ';' ? 0 : strcspn(start, "#\r\n");
    parser->rest = start + strcspn(start, "\r\n");
    parser->rest += text_starts_with(parser->rest, "\r\n") ? 2 : *parser->rest != '\0';
    parser->line++;
    const char *fault = line_fault(start, length);
    if (fault)
        (void)REFUSE(parser, "%s", fault);
    else if (length >= (size_t)size)
        (void)REFUSE(parser, "the line is longer than %d characters", size - 1);
    else
        *(char *)mempcpy(line, start, length) = '\0';
    return parser->error_line ? nullptr : line;
}

static char *unquoted(char *value)
{
    size_t length = strlen(value);
    if (length < 2 || (*value != '"' && *value != '\'') || value[length - 1] != *value)
        return value;
    value[length - 1] = '\0';
    return value + 1;
}

/* Sections only help the reader of the file. */
static int on_setting(void *user, [[maybe_unused]] const char *section, const char *name, const char *value)
{
    struct parser *parser = user;
    size_t i = 0;
    while (i < SETTING_COUNT && strcasecmp(settings[i].name, name) != 0)
        i++;
    if (i == SETTING_COUNT)
        return REFUSE(parser,
                      "unknown setting \"%s\"; there are divisor, reserved, devices, device_ids and lending",
                      name);
    if (parser->set_on_line[i])
        return REFUSE(parser, "%s is already set on line %d", settings[i].name, parser->set_on_line[i]);
    parser->set_on_line[i] = parser->line;
    char *copy = must(strdup(value));
    const char *expected = settings[i].set(&parser->config, unquoted(copy));
    free(copy);
    return expected ? REFUSE(parser, "%s is \"%s\", but must be %s", settings[i].name, value, expected) : 1;
}

bool config_parse(struct config *config, const char *text, size_t length, const char *path,
                  char error[ERROR_SIZE])
{
    if (strlen(text) < length) {
        snprintf(error, ERROR_SIZE, "%s:1: the file holds NUL bytes; save it as UTF-8", path);
        return false;
    }
    text += text_starts_with(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    struct parser parser = {{.divisor = DEFAULT_DIVISOR, .devices = -1, .lending = true}, text};
    int line = ini_parse_stream(next_line, &parser, on_setting, &parser);
    if (line && line != parser.error_line)
        snprintf(error, ERROR_SIZE, "%s:%d: expected \"name = value\"", path, line);
    else if (parser.error_line)
        snprintf(error, ERROR_SIZE, "%s:%d: %s", path, parser.error_line, parser.cause);
    else
        *config = parser.config;
    return !line && !parser.error_line;
}

bool config_load(struct config *config, const char *path, char error[ERROR_SIZE])
{
    const char *name = path ? path : DEFAULT_CONFIG;
    char *text = NEW(char, MAX_FILE_SIZE + 2);
    FILE *file = fopen(name, "re");
    size_t length = file ? fread(text, 1, MAX_FILE_SIZE + 1, file) : 0;
    bool loaded = false;
    if (file ? ferror(file) : path || errno != ENOENT)
        snprintf(error, ERROR_SIZE, "%s: %s", name, strerror(errno));
    else if (length > MAX_FILE_SIZE)
        snprintf(error, ERROR_SIZE, "%s: the file is larger than 1 MiB", name);
    else
        loaded = config_parse(config, text, length, name, error);
    if (file)
        fclose(file);
    free(text);
    return loaded;
}
