#include "client/cli/shared/output.h"

#include <errno.h>
#include <locale.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "client/cli/shared/cli.h"
#include "common/sys/cpuset.h"
#include "common/sys/text.h"

enum { DEFAULT_WIDTH = 80, LEAST_ROOM = 16 };

static bool colour;
static int width = DEFAULT_WIDTH;

void output_begin(void)
{
    /* systemd starts its children with SIGPIPE ignored. */
    signal(SIGPIPE, SIG_DFL);
    /* The daemon's text is UTF-8 whatever the user's locale, and wcwidth() must read it so. */
    setlocale(LC_CTYPE, "C.UTF-8");
    static char buffer[1 << 16];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);

    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) < 0)
        return;
    const char *no_colour = getenv("NO_COLOR"), *terminal = getenv("TERM");
    colour = !(no_colour && *no_colour) && terminal && strcmp(terminal, "dumb") != 0;
    if (size.ws_col)
        width = size.ws_col;
}

int output_flush(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        cli_fail(EXIT_ERROR, "cannot write to standard output: %s", strerror(errno));
    return EXIT_OK;
}

void refuse_operands(int argc, char **argv)
{
    if (optind < argc)
        cli_fail(EXIT_USAGE, "unexpected argument '%s'; see 'allot %s --help'", argv[optind], argv[0]);
}

bool output_has_colour(void)
{
    return colour;
}

int output_width(void)
{
    return width;
}

void output_style(int style)
{
    if (colour)
        printf("\033[%dm", style);
}

void output_heading(const char *text)
{
    output_style(STYLE_BOLD);
    fputs(text, stdout);
    output_style(STYLE_PLAIN);
    putchar('\n');
}

/* The bytes of `text` that fit in `*room` columns, which it reduces by theirs. */
static size_t fitting_prefix(const char *text, int *room)
{
    size_t length = 0;
    while (text[length]) {
        int bytes = 1, columns = 1;
        wchar_t wide;
        if (text[length] & 0x80 && (bytes = mbtowc(&wide, text + length, MB_LEN_MAX)) > 0)
            columns = abs(wcwidth(wide));
        if (columns > *room)
            break;
        *room -= columns;
        length += abs(bytes);
    }
    return length;
}

void output_wrap(FILE *stream, int column, const char *format, ...)
{
    char raw[CPUSET_TEXT_SIZE], inert[sizeof raw];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);

    for (const char *text = text_copy_inert(inert, sizeof inert, raw);;) {
        int room = width - column < LEAST_ROOM ? LEAST_ROOM : width - column;
        size_t length = fitting_prefix(text, &room), end = length;
        while (text[length] && end > 0 && text[end] != ' ' && text[end - 1] != ',')
            end--;
        end = end ? end : length;
        fwrite(text, 1, end, stream);
        fputc('\n', stream);
        text += end + strspn(text + end, " ");
        if (!*text)
            return;
        fprintf(stream, "%*s", column, "");
    }
}

void output_json(const json_t *json)
{
    /* One string is far faster than json_dumpf(), which calls fwrite() for every token. */
    char *text = json_dumps(json, JSON_REAL_PRECISION(12));
    if (!text)
        cli_fail(EXIT_ERROR, "out of memory");
    puts(text);
    free(text);
}

char *text_cell(char *cell, size_t size, const char *text, int columns)
{
    text_copy_inert(cell, size, text);
    int room = columns;
    size_t length = fitting_prefix(cell, &room);
    bool cut = cell[length] && columns > 0;
    if (cut) {
        room = columns - 1;
        length = fitting_prefix(cell, &room);
    }
    snprintf(cell + length, size - length, "%s%*s", cut ? "~" : "", room, "");
    return cell;
}

char *text_optional(char text[NUMBER_SIZE], int number)
{
    snprintf(text, NUMBER_SIZE, number < 0 ? "-" : "%d", number);
    return text;
}
